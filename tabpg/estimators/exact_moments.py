"""The exact moments of one estimate, and the figures that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tabpg.arrays import Floats, frozen
from tabpg.display import Printable
from tabpg.estimators.base import Estimator
from tabpg.estimators.setting import Setting


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Printable):
    """`mean`, `bias` and `variance` have theta's shape, and `covariance` is flat, d × d.

    Second moments are found on first use, so the mean is available where they are not. They then
    raise `TooLargeError` or `NotExactError`.
    """

    setting: Setting[Any, Any]
    estimator: Estimator
    mean: Floats
    find_variance: Callable[[], Floats] | None = None
    find_covariance: Callable[[], Floats] | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def target(self) -> Floats:
        return self.estimator.target(self.setting)

    @cached_property
    def bias(self) -> Floats:
        return frozen(self.mean - self.target)
