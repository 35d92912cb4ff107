"""Whether a sample's mean is too far from its target to be chance.

A z-test on sample variances raises false alarms when rare events carry the mean, so each
parameter's tolerance has two parts, as in Bernstein's inequality: standard errors, and the shift
that a few unseen or surplus events of the largest size would cause. Both are corrected for the
number of parameters.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from tabpg.arrays import Floats, finite_or_zero
from tabpg.estimators.problem import Problem
from tabpg.exact_moments.figures import norm
from tabpg.models.mdp import MDP

FALSE_ALARMS = 1e-3
# A sample that could hide a bias of this share of the target says nothing.
WEAKEST_POWER = 0.5
LEAST_N = 30
_ROUNDING = 1e-8
_LEAST_DEVIATION = math.sqrt(np.finfo(float).tiny)


@dataclass(frozen=True)
class BiasTest:
    """`verdict` is "biased", "unbiased" (no bias was seen) or "inconclusive".

    `excess` is the largest distance from the target as a share of its tolerance, so above 1 means
    biased. `detectable` is the tolerance's norm: a bias of that size might have gone unseen.
    """

    verdict: str
    excess: float
    detectable: float


def bias_test(
    mean: Floats,
    variance: Floats,
    n: int,
    target: Floats,
    event_size: float | Floats,
    exact_variance: Floats | None = None,
    *,
    slack: float | Floats = 0.0,
    may_be_zero: bool = True,
) -> BiasTest:
    """Judge the mean and variance of `n` estimates, or of `n` paired differences.

    `event_size` is how far one rare event could move one estimate: see `largest_event`. With
    `exact_variance`, the larger of the two variances is used. That is safe whether a rare event
    was missed, which shrinks the sample's, or was seen, which inflates it.

    `slack` is an error that no n removes, such as rounding. A target far below the noise is taken
    for 0, unless the caller knows better and turns off `may_be_zero`.
    """
    level = FALSE_ALARMS / (2 * mean.size)
    if exact_variance is not None:
        variance = np.maximum(variance, exact_variance)
    errors = -stdtrit(max(n - 1, 1), level) * np.sqrt(variance / n)
    events = -math.log(level) * np.maximum(event_size, np.sqrt(variance)) / n
    if exact_variance is not None:
        # Events that were missed shift the mean by no more than their variance allows.
        events = np.minimum(events, errors / 4)
    size = norm(target)
    tolerance = errors + events + slack + _ROUNDING * max(size, norm(mean))
    # A variance underflows long before a mean does, and then says nothing.
    tolerance = np.maximum(tolerance, _LEAST_DEVIATION)
    excess, detectable = float((abs(mean - target) / tolerance).max()), norm(tolerance)
    if excess > 1 and n >= LEAST_N:
        return BiasTest("biased", excess, detectable)
    # Beside a target of 0 every bias is large, so the yardstick is then the estimator's own noise.
    noise, yardstick = math.sqrt(variance.sum()), size
    if may_be_zero and size <= _ROUNDING * noise:
        yardstick = max(noise / 10, 4 * _LEAST_DEVIATION * math.sqrt(mean.size))
    weak = n < LEAST_N or not detectable <= WEAKEST_POWER * yardstick < math.inf
    return BiasTest("inconclusive" if weak else "unbiased", excess, detectable)


def largest_event(problem: Problem[Any, Any]) -> float | Floats:
    """About the most that one rare step could add to an estimate: a full return times a score."""
    mdp, policy = problem.mdp, problem.policy
    if not isinstance(mdp, MDP):
        return 0.0  # Gaussian noise has no rare branches.
    values = finite_or_zero(problem.truth.V)
    noise = mdp.outcomes.noise.max(initial=0)
    full_return = abs(mdp.outcomes.reward).max() + abs(values).max() + 3 * noise
    if policy.features is None:
        taken = policy.probabilities > 0
        return full_return * (policy.slope[taken] / policy.probabilities[taken]).max()
    reach = abs(policy.scores).max(axis=0)
    if not isinstance(reach, np.ndarray):
        reach = reach.toarray()
    return full_return * reach.reshape(policy.shape)
