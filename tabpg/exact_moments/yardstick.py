"""What a bias is measured against, and the verdict on a mean that is exact but for rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Floats
from tabpg.errors import TooLargeError
from tabpg.estimators.base import Estimator
from tabpg.estimators.options import true_values
from tabpg.estimators.problem import Problem, TabularProblem
from tabpg.exact.one_step import ahead
from tabpg.exact.shaping import RESOLUTION
from tabpg.exact_moments.error_bounds import gradient_rounding
from tabpg.exact_moments.figures import norm
from tabpg.exact_moments.score_rows import UNIT

# For "unbiased", the bound on rounding and the bias as computed must be within these shares of the
# yardstick. The bound is a worst case, and is usually hundreds of times the real error.
WIDEST_BOUND, LARGEST_BIAS = 1e-2, 1e-4
NO_VERDICT = (
    "Rounding could hide a bias here, so there is no verdict. A less certain policy, shorter "
    "episodes or rewards nearer to 0 leave more digits."
)


@dataclass(frozen=True, eq=False)
class Yardstick:
    """A target, with a bound on each entry's error. It is one of three kinds.

    A target that `is_clear` of its error is its own yardstick. One that `is_zero`, because its
    terms cancel or no action matters, is measured by `zero_scale`. Any other is lost in rounding.
    """

    target: Floats
    error: Floats
    zero_scale: float = 0.0

    @property
    def is_clear(self) -> bool:
        return 2 * norm(self.error) < WIDEST_BOUND * norm(self.target)

    @property
    def is_zero(self) -> bool:
        return not self.is_clear and self.zero_scale > 0

    @property
    def is_lost(self) -> bool:
        return not (self.is_clear or self.is_zero)

    def share(self, size: float) -> float | None:
        """`size` over the target's norm, or None where that would be a ratio to rounding."""
        return size / norm(self.target) if self.is_clear else None

    def verdict(self, mean: Floats, find_error: Callable[[], Floats | float]) -> str:
        """One of "biased", "unbiased" and "inconclusive". `find_error` bounds the mean's error."""
        bias, bound = abs(mean - self.target), 2 * self.error
        # No error of the mean's own would happen to put it this close to a clear target.
        if not (self.is_clear and (bias <= bound).all()):
            bound = bound + find_error()
        if (bias > bound).any():
            return "biased"
        size = norm(self.target) if self.is_clear else self.zero_scale
        if norm(bound) < WIDEST_BOUND * size and norm(bias) <= LARGEST_BIAS * size:
            return "unbiased"
        return "inconclusive"


# Estimators that are compared share a problem, and the bound takes several solves.
_KNOWN: WeakKeyDictionary[Problem[Any, Any], dict[str, Yardstick]] = WeakKeyDictionary()


def yardstick_for(problem: Problem[Any, Any], estimator: Estimator) -> Yardstick:
    known = _KNOWN.setdefault(problem, {})
    if estimator.target_name not in known:
        known[estimator.target_name] = _yardstick(problem, estimator)
    return known[estimator.target_name]


def _yardstick(problem: Problem[Any, Any], estimator: Estimator) -> Yardstick:
    truth, target = problem.truth, estimator.target(problem)
    peak = abs(target).max()
    if not isinstance(problem, TabularProblem):
        error = np.full(target.shape, 1e-9 * peak + 1e-12 * abs(truth.J))
        return Yardstick(target, error, zero_scale=abs(truth.J) or 1.0)
    reward = float(abs(problem.mdp.outcomes.reward).max())
    values = true_values(problem)
    coarse = np.full(
        target.shape, 1e-9 * peak + 1e-13 * (max(values.max(), -values.min()) + reward)
    )
    try:
        rounding = gradient_rounding(problem)
    except TooLargeError:
        return Yardstick(target, coarse)
    is_gradient = estimator.target_name == "gradient"
    error = rounding.error if is_gradient else coarse
    if (found := Yardstick(target, error)).is_clear:
        return found
    if max(norm(truth.gradient), norm(rounding.error)) < RESOLUTION * rounding.terms:
        return Yardstick(target, error, zero_scale=rounding.terms if is_gradient else reward)
    if _no_action_matters(problem):
        return Yardstick(target, error, zero_scale=reward or 1.0)
    return found


def _no_action_matters(problem: TabularProblem) -> bool:
    """Whether every advantage is 0, wherever any policy can go. Then all policies have one J."""
    from scipy.sparse.csgraph import dijkstra

    mdp, truth = problem.mdp, problem.truth
    moves = mdp.transitions.tocoo()
    links = sp.csr_matrix(
        (np.ones(moves.nnz), (moves.row // mdp.n_actions, moves.col)), (mdp.n_states,) * 2
    )
    distance = dijkstra(links, indices=np.flatnonzero(mdp.start), unweighted=True, min_only=True)
    possible = distance <= np.arange(mdp.horizon)[:, None] if mdp.horizon else distance < np.inf
    choosing = possible & ~mdp.ends & (mdp.available.sum(axis=1) > 1)
    size = abs(truth.V) + mdp.expectation(abs(mdp.outcomes.reward)).max(axis=1)
    gap = abs(truth.advantage)
    if mdp.average:
        size = size + abs(truth.gain)
        gap = gap + abs(ahead(mdp, truth.gain) - truth.gain[:, None]) * mdp.available
    return bool((gap.max(axis=-1) <= 8 * UNIT * size)[choosing].all())
