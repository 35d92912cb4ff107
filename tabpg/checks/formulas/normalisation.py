"""What is done to raw advantages on their way to the score: baselines, deviations and means."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from tabpg.arrays import Flags, Floats, Integers
from tabpg.checks.formulas.rollout import Rollout, ratio_or_zero, total


class Scope(StrEnum):
    """The numbers that share a mean or a deviation."""

    NONE = "none"
    EPISODE = "the steps of its own episode"
    GROUP = "the episodes of its group"
    GROUP_STEPS = "the steps of its group"
    BATCH = "the episodes of the batch"
    STEPS = "the steps of the batch"
    CELLS = "the steps of the batch, with its padding as zeros"
    ROW_CELLS = "its own row, with the padding as zeros"
    TIME = "the batch's steps at the same time"
    TIME_CELLS = "the batch's rows at the same time"
    STATE = "the batch's visits to the same state"


class Divisor(StrEnum):
    """The count of steps that a loss divides by. NONE is any constant."""

    NONE = "none"
    LENGTH = "its episode's length"
    SPAN = "its episode's length, with the masked steps"
    BATCH = "the number of steps in the batch"
    GROUP = "the number of steps in its group"
    MICRO_BATCH = "the number of steps in its micro-batch"


class Drop(StrEnum):
    """Steps that are given weight 0."""

    ROW_END = "the last step of each row"
    CUT_EPISODE = "every step of an episode that is cut"
    FULL_EPISODE = "every step of an episode that ends on its time limit"
    CUT = "each truncated step"
    BOTH_FLAGS = "each step that is both terminated and truncated"
    TERMINATED = "each step that terminates an episode"

    def steps(self, rollout: Rollout) -> Flags:
        match self:
            case Drop.ROW_END:
                return rollout.last & rollout.packed
            case Drop.CUT_EPISODE:
                return total(rollout.episode, rollout.cut) > 0
            case Drop.FULL_EPISODE:
                return total(rollout.episode, rollout.terminated & rollout.truncated) > 0
            case Drop.CUT:
                return rollout.cut
            case Drop.BOTH_FLAGS:
                return rollout.terminated & rollout.truncated
        return rollout.terminated & ~rollout.truncated


@dataclass(frozen=True)
class Normalisation:
    """The stages, in the order in which they act. The defaults change nothing.

    The mean over `baseline` is subtracted, and the result divided by the raw advantages' deviation
    over `deviation`. Whitening then does the same over `whitened_mean` and `whitened_deviation`.
    `epsilon` is added to each deviation, or with `epsilon_power=2` to its square. Last come γᵗ, the
    `dropped` steps and the `divisor`, which includes those steps if it `counts_dropped`. A
    micro-batch is `split` episodes in a row, or if that is negative, every `-split`-th one.

    >>> rollout = Rollout.of([1, 3, 5, 5], [True] * 4, group=[0, 0, 1, 1])
    >>> Normalisation(Scope.GROUP, Scope.GROUP).apply(rollout, rollout.rewards).tolist()
    [-1.0, 1.0, 0.0, 0.0]
    """

    baseline: Scope = Scope.NONE
    deviation: Scope = Scope.NONE
    whitened_mean: Scope = Scope.NONE
    whitened_deviation: Scope = Scope.NONE
    ddof: int = 0
    epsilon: float = 0.0
    epsilon_power: int = 1
    discounted: bool = False
    dropped: tuple[Drop, ...] = ()
    divisor: Divisor = Divisor.NONE
    split: int = 0
    counts_dropped: bool = False

    @property
    def scopes(self) -> tuple[Scope, Scope, Scope, Scope]:
        return self.baseline, self.deviation, self.whitened_mean, self.whitened_deviation

    @property
    def standardises(self) -> bool:
        return (self.deviation, self.whitened_deviation) != (Scope.NONE, Scope.NONE)

    def aggregated_like(self, other: "Normalisation") -> "Normalisation":
        """These statistics, with the other's γᵗ, dropped steps and divisor."""
        return replace(
            self,
            discounted=other.discounted,
            dropped=other.dropped,
            divisor=other.divisor,
            split=other.split,
            counts_dropped=other.counts_dropped,
        )

    def apply(self, rollout: Rollout, raw: Floats) -> Floats:
        """Each step's weight, in a loss that sums over steps and averages over episodes."""
        return self.advantages(rollout, raw)[0] * self.factors(rollout)

    def advantages(self, rollout: Rollout, raw: Floats) -> tuple[Floats, Floats]:
        """The centred and standardised advantages, and the last deviation used, without its ε."""
        spread = np.ones(len(raw))
        stages = (self.baseline, self.deviation), (self.whitened_mean, self.whitened_deviation)
        for centre, scale in stages:
            centred = raw if centre == Scope.NONE else raw - mean(rollout, raw, centre)
            if scale != Scope.NONE:
                spread, power = deviation(rollout, raw, scale, self.ddof), self.epsilon_power
                centred = ratio_or_zero(centred, (spread**power + self.epsilon) ** (1 / power))
            raw = centred
        return raw, spread

    def factors(self, rollout: Rollout) -> Floats:
        """What multiplies each step's term, whatever the rewards are."""
        kept = rollout.mask.copy()
        for drop in self.dropped:
            kept &= ~drop.steps(rollout)
        factors = np.where(kept, rollout.discounts if self.discounted else 1.0, 0.0)
        if self.divisor == Divisor.NONE:
            return factors
        counted = rollout.mask if self.counts_dropped else kept
        if self.divisor == Divisor.SPAN:
            counted = counted | rollout.holes
        ids = self._divided_together(rollout)
        episodes = total(ids, rollout.starts)
        if self.divisor == Divisor.BATCH and rollout.averaged:
            return factors * ratio_or_zero(rollout.averaged, total(ids, counted))
        return factors * ratio_or_zero(episodes, total(ids, counted))

    def _divided_together(self, rollout: Rollout) -> Integers:
        if self.divisor == Divisor.BATCH:
            return rollout.batch
        if self.divisor == Divisor.GROUP and rollout.group is not None:
            return rollout.group
        if self.divisor != Divisor.MICRO_BATCH:
            return rollout.episode
        if rollout.micro_batch is not None:
            return rollout.micro_batch
        first = rollout.episode[np.unique(rollout.batch, return_index=True)[1]][rollout.batch]
        place = rollout.episode - first
        return first + (place // self.split if self.split > 0 else place % -self.split)


def mean(rollout: Rollout, raw: Floats, scope: Scope) -> Floats:
    """For each step, the mean of `raw` over its scope. An episode's number is its first step's."""
    ids, counted, size = _members(rollout, scope)
    return ratio_or_zero(total(ids, raw * counted), size)


def deviation(rollout: Rollout, raw: Floats, scope: Scope, ddof: int = 0) -> Floats:
    """The standard deviation over the same scope. It is exactly 0 where all the numbers tie."""
    ids, counted, size = _members(rollout, scope)
    centre = ratio_or_zero(total(ids, raw * counted), size)
    squares = total(ids, (raw - centre) ** 2 * counted) + (size - total(ids, counted)) * centre**2
    spread = np.sqrt(ratio_or_zero(squares, np.maximum(size - ddof, 0)))
    return np.where(spread > 1e-13 * abs(centre), spread, 0.0)


def _members(rollout: Rollout, scope: Scope) -> tuple[Integers, Flags, Floats]:
    """Ids that are shared within a scope, the steps that count, and the scope's size."""
    ids, counted = rollout.batch, rollout.mask
    if scope in (Scope.GROUP, Scope.GROUP_STEPS) and rollout.group is not None:
        ids = rollout.group
    elif scope in (Scope.EPISODE, Scope.ROW_CELLS):
        ids = rollout.episode
    elif scope in (Scope.TIME, Scope.TIME_CELLS):
        ids = ids * (rollout.t.max() + 1) + rollout.t
    elif scope == Scope.STATE and rollout.states is not None:
        ids = ids * (rollout.states.max() + 1) + rollout.states
    if scope in (Scope.GROUP, Scope.BATCH):
        counted = rollout.starts
    if scope == Scope.TIME_CELLS:
        return ids, counted, total(rollout.batch, rollout.starts)
    if scope in (Scope.CELLS, Scope.ROW_CELLS):
        return ids, counted, total(ids, 1 + rollout.padding)
    return ids, counted, total(ids, counted)
