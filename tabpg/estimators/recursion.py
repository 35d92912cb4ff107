"""A likelihood-ratio estimator on one model and policy, reduced to tables of numbers.

The sampler runs a `Recursion`, and the exact moments are read from the same tables.
"""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tabpg.arrays import Floats, frozen
from tabpg.errors import EstimatorError, TabpgError
from tabpg.estimators.options import require_ending, sampled_steps
from tabpg.estimators.step import Affine, Agent, Coefficient, Coefficients, EveryOutcome, Step
from tabpg.exact.chain import induced_chain, weighted_chain
from tabpg.lazy import cached_property
from tabpg.limits import MAX_STEP_TABLE_ENTRIES, require_room
from tabpg.linalg.divergence import explosive_states
from tabpg.linalg.markov import Chain
from tabpg.models.mdp import MDP
from tabpg.policies.bound import BoundPolicy

_NUDGE = 2.0**-20


class RewardSlopes(NamedTuple):
    """How much of a reward's noise enters the two terms."""

    term: Coefficient = 0.0
    first_term: Coefficient = 0.0


@dataclass(frozen=True, eq=False)
class Recursion:
    """The estimate is `scale` times the ĝ of `Coefficients`, at an episode's first step.

    `truncation` cuts episodes (the horizon or `max_steps`), and None lets them run. Where one is
    cut and has not ended, Y′ is `tail` at the next state, or 0 if that is None.

    With `whole_return`, every score of an episode gets the same weight: Y less the baseline, both
    at the first step. With a `parameter_baseline` b, shaped like theta, each score ψ loses b ∘ ψ as
    if b were a baseline.
    """

    name: str
    coefficients: Callable[[Step], Coefficients]
    policy: BoundPolicy
    agent: Agent
    truncation: int | None = None
    behaviour: BoundPolicy | None = None
    baseline: Floats | None = None  # (time_steps, S)
    parameter_baseline: Floats | None = None
    tail: Floats | None = None  # (S,)
    scale: float = 1.0
    whole_return: bool = False

    @property
    def mdp(self) -> MDP:
        """The model that episodes are drawn from. Its gamma and horizon play no further part."""
        return self.policy.mdp

    @property
    def drawing(self) -> BoundPolicy:
        """The policy that draws the actions."""
        return self.behaviour or self.policy

    @cached_property
    def _at_one_outcome(self) -> Coefficients:
        """These show which coefficients vary, at little cost."""
        step = EveryOutcome(self.agent, self.truncation, outcomes=np.zeros(1, np.intp))
        return self.coefficients(step)

    @property
    def table_size(self) -> int:
        """The entries of the largest table, found without building it."""
        return len(self.mdp.pairs) * max(np.size(part) for part in self._at_one_outcome[:-1])

    @property
    def all_actions(self) -> Floats | None:
        return self._at_one_outcome.all_actions

    @property
    def all_actions_only(self) -> bool:
        """Whether the action that was drawn has no weight of its own."""
        if self.all_actions is None or self.baseline is not None:
            return False
        slopes = self.reward_slopes or RewardSlopes(first_term=1.0)
        parts = self.tables.first_term, self.tables.first_decay, slopes.first_term
        return not any(np.any(part) for part in parts)

    @cached_property
    def tables(self) -> Coefficients:
        """Each coefficient as a number, or else as (time_steps, outcomes).

        time_steps is 1 where it does not vary. Coefficients that are equal are the same object.
        """
        return compacted(self._evaluate(EveryOutcome(self.agent, self.truncation)))

    @cached_property
    def reward_slopes(self) -> RewardSlopes | None:
        """None if rewards are noisy and the tables don't say what the noise does."""
        if not len(self.mdp.outcomes.noise):
            return RewardSlopes()
        step = EveryOutcome(self.agent, self.truncation)
        found = self.affine_in(step, "reward", step.reward)
        return None if found is None else found[1]

    def affine_in(
        self, step: EveryOutcome, field: str, centre: Coefficient
    ) -> tuple[Coefficients, RewardSlopes] | None:
        """The coefficients where a field is `centre`, and the two terms' slopes in it.

        It is None unless the terms are affine in that field, and the rest is free of it.
        """
        setattr(step, field, Affine(centre, 1.0))
        try:
            given = self.coefficients(step)
        except (TypeError, AttributeError, TabpgError):
            return None
        factors = given.decay, given.first_decay, given.discount, given.baseline_weight
        if any(isinstance(factor, Affine) for factor in factors):
            return None
        term, first_term = Affine.of(given.term), Affine.of(given.first_term)
        slopes = RewardSlopes(compact(term.slope), compact(first_term.slope))
        return given._replace(term=term.offset, first_term=first_term.offset), slopes

    def with_noise(self) -> Iterator[Coefficients]:
        """The tables at rewards across the range of their noise."""
        outcomes = self.mdp.outcomes
        for deviations in np.linspace(-6, 6, 24):
            yield compacted(
                self._with_field("reward", outcomes.reward + deviations * outcomes.noise)
            )

    @cached_property
    def sampled_steps(self) -> int | None:
        """Where a sampled episode is cut: at `truncation`, or else once the rest is negligible."""
        if self.truncation:
            return self.truncation
        possible = [self.tables] if self.reward_slopes else self.with_noise()
        fading = max(
            self._growth(f) for tables in possible for f in (tables.discount, tables.decay)
        )
        if self.whole_return or fading >= 1:
            require_ending(self.drawing, self.name)
            return None
        steps = sampled_steps(None, fading)
        assert steps is not None
        # The first decay need not be small, so it reaches one step further than the others.
        return steps if self.tables.first_decay is self.tables.decay else steps + 1

    @cached_property
    def term_sizes(self) -> tuple[Floats, Floats]:
        """The sizes of the numbers that went into `term` and `first_term`, by outcome.

        A small TD error may be the difference of two huge values, and then has their rounding.
        """
        tables, step = self.tables, EveryOutcome(self.agent, self.truncation)
        self.coefficients(step)
        term, first_term = map(np.abs, np.atleast_2d(tables.term, tables.first_term))
        for name in vars(step).keys() & {"reward", "value", "next_value", "q"}:
            moved = self._with_field(name, getattr(step, name) * (1 + _NUDGE))
            term = term + np.abs(moved.term - tables.term) / _NUDGE
            first_term = first_term + np.abs(moved.first_term - tables.first_term) / _NUDGE
        return term, first_term

    def with_discount(self, discount: float) -> "Recursion":
        def coefficients(step: Step) -> Coefficients:
            return self.coefficients(step)._replace(discount=discount)

        return dataclasses.replace(self, coefficients=coefficients)

    def require_mean(self) -> None:
        """Refuse a recursion whose sums don't converge."""
        if self.truncation:
            return
        if self.whole_return:
            require_ending(self.drawing, self.name)
        for key in ("discount", "decay"):
            factor = getattr(self.tables, key)
            growth = self._growth(factor)
            if growth < 1:
                continue
            if growth == 1 and isinstance(factor, float):
                require_ending(self.drawing, self.name)
                continue
            chain = self._chain_of(factor)
            if growth == 1 and not chain.may_not_end.any():
                continue
            if growth == 1:
                require_ending(self.drawing, self.name)
            if (explosive := explosive_states(chain)).any():
                raise EstimatorError(
                    f"The recursion of {self.name} diverges, so the estimate has no mean: from "
                    f"state {self.mdp.quote_state(int(explosive.argmax()))}, products of its {key} "
                    "grow faster than episodes end. Make it smaller, or set max_steps."
                )

    @cached_property
    def _chances(self) -> Floats:
        """(outcomes,): the chance of each, given its state, under a stationary behaviour."""
        return self.drawing.by_state[0].ravel()[self.mdp.pairs] * self.mdp.outcomes.probability

    def _growth(self, factor: Coefficient) -> float:
        """The most by which one step multiplies a product of this factor, on average."""
        if isinstance(factor, float):
            return abs(factor)
        means = np.bincount(self.mdp.outcome_states, self._chances * np.abs(factor)[0])
        # Importance ratios have a mean of 1 but for rounding.
        return round(float(means.max()), 12)

    def _chain_of(self, factor: Coefficient) -> Chain:
        """The behaviour's chain weighed by the factor's size, on the states that it reaches."""
        mdp = self.mdp
        reached = induced_chain(mdp, self.drawing.by_state[0]).reached(mdp.live_start > 0)
        return weighted_chain(mdp, self._chances * np.abs(factor).ravel()).within(reached)

    def _with_field(self, name: str, values: Floats) -> Coefficients:
        step = EveryOutcome(self.agent, self.truncation)
        setattr(step, name, values)
        return self._evaluate(step)

    def _evaluate(self, step: EveryOutcome) -> Coefficients:
        what = f"The coefficients of {self.name} for every step and outcome"
        remedy = "Cut episodes sooner, or use sample()."
        require_room(self.table_size, what, remedy, copies=4, most=MAX_STEP_TABLE_ENTRIES)
        return self.coefficients(step)


def compact(coefficient: Coefficient) -> Coefficient:
    """A number if all entries are equal, and else a table with as few time steps as it needs."""
    table = np.atleast_2d(coefficient)
    if len(table) > 1 and (table[0] == table[-1]).all() and (table == table[0]).all():
        table = table[:1]
    if len(table) == 1 and (table == table[0, 0]).all():
        return float(table[0, 0])
    return frozen(table)


def compacted(coefficients: Coefficients) -> Coefficients:
    def first(own: Coefficient, later: Coefficient, compact_later: Coefficient) -> Coefficient:
        return compact_later if own is later or np.all(own == later) else compact(own)

    term, decay = compact(coefficients.term), compact(coefficients.decay)
    return Coefficients(
        term=term,
        decay=decay,
        first_term=first(coefficients.first_term, coefficients.term, term),
        first_decay=first(coefficients.first_decay, coefficients.decay, decay),
        discount=compact(coefficients.discount),
        baseline_weight=compact(coefficients.baseline_weight),
        all_actions=coefficients.all_actions,
    )
