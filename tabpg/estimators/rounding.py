"""How far rounding can move an exact mean or its target, so that it is not taken for a bias."""

from typing import Any

import numpy as np

from tabpg.arrays import Floats
from tabpg.estimators.base import Estimator
from tabpg.estimators.setting import Setting


def target_rounding(setting: Setting[Any, Any], estimator: Estimator) -> Floats:
    """A bound per parameter on the rounding error in what `estimator` estimates."""
    target = estimator.target(setting)
    return np.full(target.shape, 1e-9 * abs(target).max() + 1e-12 * abs(setting.truth.J))
