"""Which batches an estimator's expectation is taken over: all of them, or else a sample."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Floats, Integers
from tabpg.checks.diagnosis.numbers import agree
from tabpg.checks.probes.calls import Arranger, Calls
from tabpg.checks.probes.models import Pool, Probe, sample_size
from tabpg.checks.probes.packing import FILLER
from tabpg.checks.probes.survey import Plan, Survey
from tabpg.checks.probes.trial import Trial
from tabpg.episodes.enumeration import Episodes
from tabpg.episodes.multisets import multisets
from tabpg.episodes.user_function import FunctionError

# Of these, an estimator that couples episodes is given the first that it does not raise on.
COUPLED_BATCHES = (4, 8, 24)
# What all the probes may cost together, and what one model may if nothing smaller will do.
USUAL_CALLS, MAX_CALLS = 300, 20_000
USUAL_EPISODES, MAX_EPISODES = 20_000, 400_000
_DENSE_ENTRIES = 1_000_000


class Runner(NamedTuple):
    """`run` gives a weight per step, or the slopes in each step's logits, or if `by_call`, each
    call's gradient. One that is `free` makes no call to the user's function."""

    run: Callable[[Trial], Floats]
    by_call: bool = False
    free: bool = False

    def gradients(self, trial: Trial) -> Any:
        output = self.run(trial)
        return output if self.by_call else unit_gradients(trial.calls, output)


def unit_gradients(calls: Calls, output: Floats) -> Any:
    """(units, d), dense or sparse, from a weight per step or the slopes in each step's logits."""
    policy, width = calls.probe.policy, calls.probe.mdp.n_actions
    actions = calls.actions[:, None] if output.ndim == 1 else np.arange(width)
    entries = calls.policy_rows[:, None] * width + actions
    starts = calls.episodes.offsets[:: calls.size] * entries.shape[1]
    shape = len(calls.chances), policy.probabilities.size
    score_weights = sp.csr_array((output.ravel() / calls.size, entries.ravel(), starts), shape)
    # Slopes go through the logits themselves. The scores would centre what is not centred.
    matrix = policy.scores if output.ndim == 1 or not policy.is_softmax else policy.features
    result: Any = score_weights if matrix is None else score_weights @ matrix
    if isinstance(result, np.ndarray) or np.prod(result.shape) <= _DENSE_ENTRIES:
        return dense(result)
    result.sum_duplicates()
    return result


def dense(matrix: Any) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


@dataclass(frozen=True, eq=False)
class UnitDesign:
    """A unit is `size` episodes that the estimator may couple.

    With `whole_calls` each is a call to itself, and else they share calls. If `ordered`, the order
    within a unit matters.
    """

    arranger: Arranger
    estimator: Runner
    size: int
    whole_calls: bool = False
    ordered: bool = False

    @classmethod
    def of(cls, survey: Survey, estimator: Runner) -> "UnitDesign":
        """By trying the same episodes in other company and in other orders."""
        options, arranger, plan = survey.options, survey.arranger, survey.plans[0]
        group = options.group or 1
        design = cls(arranger, estimator, group)
        if not survey.repeatable:
            return replace(design, size=arranger.per_call * group, whole_calls=True)
        if not design._separates(plan, survey.tolerance):
            several = group * min(2, arranger.per_call)
            size = options.batch or (several if options.group else design._least_batch(plan))
            design = replace(design, size=size, whole_calls=True)
        if design.size == 1:
            return design
        return replace(design, ordered=not design._ignores_order(plan, survey.tolerance))

    @property
    def group(self) -> int:
        return self.arranger.options.group or 1

    def affordable(self, probes: list[Probe], least: int) -> list[Probe]:
        """The probes that fit the usual budget, or else the `least` smallest, or else none."""
        shares = not (self.whole_calls or self.estimator.by_call)
        price = 1 / (self.arranger.per_call if shares else 1)
        usual, most = USUAL_CALLS / price, MAX_CALLS / price
        if self.estimator.free:
            usual, most = USUAL_EPISODES / self.size, MAX_EPISODES / self.size
        chosen: list[Probe] = []
        for probe in probes:
            if sum(map(self._count, [*chosen, probe])) <= usual:
                chosen.append(probe)
        if len(chosen) < least:
            chosen = sorted(probes, key=self._count)[:least]
        return chosen if sum(map(self._count, chosen)) <= most else []

    def enumerated(self, probe: Probe, critic: Floats, cells: int) -> Iterator[Trial]:
        """Every unit with its probability, in trials of about `cells` cells."""
        assert probe.pool is not None
        units, chances = self._all_units(probe.pool)
        step = self._units_per_trial(cells)
        for first in range(0, len(units), step):
            part = slice(first, first + step)
            yield self._trial(probe, probe.pool.episodes, units[part], chances[part], critic)

    def sampled(self, probe: Probe, critic: Floats, cells: int, share: int = 1) -> Iterator[Trial]:
        """Random units of equal weight, from one `share` of the episodes that a check draws."""
        options, groups = self.arranger.options, self.size // self.group
        count = -(-sample_size(options, self.arranger.width) // (self.size * share))
        step = self._units_per_trial(cells)
        for first in range(0, count, step):
            drawn = min(step, count - first)
            episodes, units = probe.draw(drawn * groups, self.group, options.seed, first * groups)
            chances = np.full(drawn, 1 / count)
            yield self._trial(probe, episodes, units.reshape(drawn, -1), chances, critic)

    def _count(self, probe: Probe) -> float:
        """How many different units there are."""
        if probe.pool is None:
            return math.inf

        def ways(kinds: int, size: int) -> int:
            return kinds**size if self.ordered else math.comb(kinds + size - 1, size)

        groups = sum(ways(int(k), self.group) for k in np.bincount(probe.pool.starts))
        count = ways(groups, self.size // self.group) if groups <= MAX_EPISODES else math.inf
        return count if count * self.size <= MAX_EPISODES else math.inf

    def _units_per_trial(self, cells: int) -> int:
        per_call = self.arranger.per_call
        return max(cells // (self.size * self.arranger.width * per_call), 1) * per_call

    def _trial(
        self, probe: Probe, episodes: Episodes, units: Integers, chances: Floats, critic: Floats
    ) -> Trial:
        whole_calls = self.whole_calls
        if self.estimator.by_call and not whole_calls:  # Copies fill the call, and keep its mean.
            units, whole_calls = np.tile(units, self.arranger.per_call), True
        return Trial.of(self.arranger.arrange(probe, episodes, units, chances, whole_calls), critic)

    def _all_units(self, pool: Pool) -> tuple[Integers, Floats]:
        groups, chances = self._draws(pool.chances, self.group, pool.starts)
        chosen, chances = self._draws(chances, self.size // self.group, np.zeros(len(chances), int))
        return groups[chosen].reshape(len(chosen), -1), chances

    def _draws(self, chances: Floats, size: int, labels: Integers) -> tuple[Integers, Floats]:
        """Each way to draw `size` items that share a label, and its probability."""
        if not self.ordered:
            return multisets(chances, size, labels)
        parts = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        units = np.array([unit for part in parts for unit in product(part, repeat=size)])
        mass = np.bincount(labels, chances)[labels[units[:, 0]]]
        return units, chances[units].prod(axis=1) / mass ** (size - 1)

    def _gradients(self, plan: Plan, units: Integers, whole_calls: bool) -> Floats:
        trial = plan.trial(self.arranger, units, whole_calls)
        return dense(self.estimator.gradients(trial))[trial.calls.places != FILLER]

    def _separates(self, plan: Plan, tolerance: float) -> bool:
        """Whether each unit's estimate is the same whatever else is in its call."""
        units, per_call = plan.units, self.arranger.per_call
        if per_call == 1 and not self.arranger.fills_rows:
            return True
        try:
            if self.estimator.by_call:
                units = np.resize(units, (min(2 * per_call, max(per_call, 12)), units.shape[1]))
                units = units[: len(units) - len(units) % per_call]
                alone = self._gradients(plan, np.tile(units, per_call), True)
                mixed = self._gradients(plan, units.reshape(-1, per_call * units.shape[1]), True)
                return agree(alone.reshape(len(mixed), per_call, -1).mean(axis=1), mixed, tolerance)
            order = np.random.default_rng(1).permutation(len(units))
            first = self._gradients(plan, units, False)
            return all(
                agree(self._gradients(plan, units[chosen], False), first[chosen], tolerance)
                for chosen in (order, np.repeat(order[:2], per_call))
            )
        except FunctionError:
            return False

    def _ignores_order(self, plan: Plan, tolerance: float) -> bool:
        size, group = self.size, self.group
        units = np.resize(plan.units, (5, size))
        within = np.arange(size).reshape(-1, group if group > 1 else size)
        swapped = within[:, [1, 0, *range(2, within.shape[1])]]
        orders = [within, np.roll(within, 1, axis=1), swapped, within[::-1]]
        first, *others = (self._gradients(plan, units[:, o.ravel()], True) for o in orders)
        return all(agree(other, first, tolerance) for other in others)

    def _least_batch(self, plan: Plan) -> int:
        for size in COUPLED_BATCHES[:-1]:
            try:
                self._gradients(plan, np.resize(plan.units, (1, size)), True)
            except FunctionError as failure:
                if failure.error:
                    continue
            return size
        return COUPLED_BATCHES[-1]
