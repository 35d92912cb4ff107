"""What all runs have in common, from `train`'s arguments and from what is chosen in their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats, amount, floats, fraction
from tabpg.errors import PolicyError, TabpgError
from tabpg.estimators.custom import DEFAULT_LAM
from tabpg.lq.policies import BoundLinear, Gaussian
from tabpg.policies.base import Policy
from tabpg.policies.bound import BoundPolicy
from tabpg.training.critics import Critic, learned_critic
from tabpg.training.gradients import GradientSource, OneRun
from tabpg.training.iterates import Iterates
from tabpg.training.linear import LinearIterates
from tabpg.training.methods import Method
from tabpg.training.optimizers import Optimizer
from tabpg.training.ppo import CRITIC_RATE
from tabpg.training.tabular.tables import TabularIterates
from tabpg.verbs.truth import solve

Schedule = float | Sequence[float] | Floats | Callable[[int], float]
"""One number, one for each update, or a function of the update's index from 0."""

# A score grows as 1/probability or 1/std, so by default neither may fall below this.
SCORE_FLOOR = 0.01
LEAST_STD = 1e-8
# With one of `rate` and `optimizer` given, these stand for the other.
USUAL_RATE, USUAL_OPTIMIZER = 0.01, "sgd"
# How far a chosen rate lets the first step change the log-probabilities.
FIRST_CHANGE = 0.045
_TRIALS = 8


class Schedules(NamedTuple):
    """A number for each update, and for one more at which the last record is taken."""

    rate: Floats
    entropy: Floats
    barrier: Floats


@dataclass(frozen=True)
class TrainConfig:
    """`start` is the first policy, as a stack of one."""

    method: Method
    start: Iterates
    source: GradientSource
    optimizer: Optimizer
    schedules: Schedules
    record_every: int
    seed: int
    new_critic: Callable[[int], Critic] | None
    state: object
    keeps_thetas: bool
    keeps_moments: bool
    moments_of: OneRun | None  # None for the true gradient too, which has no bias or variance.

    @property
    def updates(self) -> int:
        return self.method.updates


def as_schedule(given: Schedule, what: str, updates: int) -> Floats:
    """A number for each update, with the last again for the last record."""
    count = max(updates, 1)
    if callable(given):
        try:
            numbers = [given(update) for update in range(count)]
        except Exception as cause:
            raise TabpgError(
                f"The schedule of {what} raised {type(cause).__name__}: {cause}. It must take an "
                "update's index, from 0, and return a number."
            ) from cause
    elif np.iterable(given) and not isinstance(given, str):
        numbers = given  # type: ignore[assignment]
    else:
        return np.broadcast_to(amount(given, what), updates + 1)
    table = floats(numbers, f"The schedule of {what}")
    if table.shape != (count,):
        raise TabpgError(
            f"The schedule of {what} has shape {table.shape}. Give one number for each of the "
            f"{count:,} updates."
        )
    if table.min() < 0:
        update = int((table < 0).argmax())
        raise TabpgError(f"{what} is {table[update]:g} at update {update}; it must be 0 or more.")
    return np.append(table, table[-1])


def first_iterates(
    method: Method, entropy: float, barrier: float, floor: float | None
) -> tuple[Iterates, list[str]]:
    """Whatever is wrong at the start is bad input, not a divergence, so it is raised here."""
    start, policy = method.start, method.start.policy
    _ = solve(start.mdp, policy, entropy) if entropy else start.truth
    if barrier and not isinstance(policy, BoundPolicy):
        raise PolicyError("barrier is for tabular models. On this one, use entropy or floor.")
    if barrier:
        _ = policy.scale  # This refuses a probability of 0.
    least, notes = _checked_floor(policy, floor, bool(entropy or barrier) or not method.is_exact)
    thetas = policy.source.theta.reshape(1, -1)
    if not isinstance(policy, BoundPolicy):
        return LinearIterates(policy, least, thetas), notes
    bound = BoundPolicy(policy.mdp, policy.source.for_training(), policy.probabilities)
    return TabularIterates(bound, least, thetas), notes


def critic_maker(method: Method, rate: float | None) -> Callable[[int], Critic] | None:
    estimator = method.estimator
    own_rate, lam = estimator.option("critic_rate"), estimator.option("lam")
    if rate is not None and not method.learns_critic:
        raise TabpgError("critic_rate is for a critic that learns. Add critic=learned, or drop it.")
    if rate is not None and own_rate not in (None, CRITIC_RATE):
        raise TabpgError(f"Both train and {estimator.spec} set critic_rate. Drop one.")
    if not method.learns_critic:
        return None
    if rate is None:
        rate = CRITIC_RATE if own_rate is None else own_rate
    rate, lam = fraction(rate, "critic_rate"), DEFAULT_LAM if lam is None else lam
    return partial(learned_critic, method.start.mdp, rate=rate, lam=lam)


def chosen_rate(start: Iterates) -> float:
    """A rate for Adam, to one digit, at which its first step changes log π by `FIRST_CHANGE`.

    That step moves every parameter by the rate, whatever the scale of the rewards. So only the
    scale of the parameters is left to find. The signs are taken to be the true gradient's.
    """
    gradient = start.objective().gradient
    signs = np.where(gradient == 0, (-1.0) ** np.arange(gradient.size), np.sign(gradient))
    rate = USUAL_RATE
    for _ in range(_TRIALS):
        with np.errstate(all="ignore"):
            change = start.log_change(start.project(start.thetas + rate * signs))[0]
        if change < 1e-12:  # The step changes nothing, and so shows no scale.
            break
        factor = FIRST_CHANGE / change if change < np.inf else 0.1
        rate *= float(np.clip(factor, 0.01, 100))
        if abs(factor - 1) < 0.1:
            return float(f"{rate:.0e}")
    return USUAL_RATE


def _has_floor(policy: Policy) -> bool:
    return policy.theta_is_pi or (policy.is_constrained and policy.is_foreign)


def _checked_floor(
    policy: BoundPolicy | BoundLinear, floor: float | None, scored: bool
) -> tuple[float, list[str]]:
    """The least probability or std, and any note that says so. `scored` is whether 1/it is used."""
    source = policy.source
    if isinstance(policy, BoundPolicy) and _has_floor(policy.source):
        even = 1 / max(policy.mdp.offered.sum(axis=1).max(), 1)
        default = min(SCORE_FLOOR, even / 10) if scored else 0.0
        least = default if floor is None else amount(floor, "floor")
        if least >= even:
            raise PolicyError(f"floor is {least:g}; with these actions it must be below {even:g}.")
        if scored and not least and not policy.is_softmax:
            raise PolicyError("floor is 0, where scores and the entropy's slope fail. Raise it.")
        if not least or policy.is_softmax:
            return least, []
        return least, [f"No probability is let fall below floor = {least:g}."]
    if isinstance(source, Gaussian):
        default = min(SCORE_FLOOR if scored else LEAST_STD, float(source.std.min()))
        least = default if floor is None else max(amount(floor, "floor"), LEAST_STD)
        return least, [f"The std is not let fall below floor = {least:g}."]
    if floor is not None:
        raise PolicyError(
            f"floor is for Direct and Gaussian policies, not {type(source).__name__}. Leave it out."
        )
    return 0.0, []
