"""The public `moments`."""

from typing import Any

from tabpg.estimators.exact_moments import Moments
from tabpg.estimators.setting import setting_for
from tabpg.estimators.specs import as_estimator


def moments(mdp: Any, policy: Any = None, estimator: Any = "reinforce") -> Moments:
    """The exact mean, bias and variance of one estimate, with no sampling."""
    return as_estimator(estimator).moments(setting_for(mdp, policy))
