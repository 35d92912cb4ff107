"""What an estimator sees of a transition, and the coefficients that it answers with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from tabpg.arrays import Flags, Floats, Integers
from tabpg.errors import suggest
from tabpg.exact.one_step import action_values, discount
from tabpg.lazy import cached_property
from tabpg.limits import require_room
from tabpg.models.mdp import MDP

STEP_FIELDS = (
    "state",
    "action",
    "next_state",
    "reward",
    "terminated",
    "gamma",
    "probability",
    "ratio",
    "value",
    "next_value",
    "td_error",
    "q",
)
Coefficient = float | Floats
"""A number, or an array that broadcasts to a step's `shape`."""


class Coefficients(NamedTuple):
    """An estimator's recursion. A prime marks the next step's value, which is 0 after the last.

        Y = term + decay Y′
        ĝ = ψ (first_term − baseline_weight b(s) + first_decay Y′) + z + discount ĝ′

    ψ is the score, b the estimator's baseline if it has one, and z = Σₐ ∇π(a|s) all_actions(s, a).
    """

    term: Coefficient
    decay: Coefficient
    first_term: Coefficient
    first_decay: Coefficient
    discount: Coefficient
    baseline_weight: Coefficient = 1.0
    all_actions: Floats | None = None  # (..., time_steps, S, A)


class Affine(NDArrayOperatorsMixin):
    """offset + slope · x, for an unknown x that stands in for one of a step's fields.

    It can be added, scaled and selected, and all else raises. So a recursion that runs on it is
    proved to be affine in that field, which no finite set of trial values could show.
    """

    def __init__(self, offset: Coefficient, slope: Coefficient) -> None:
        self.offset, self.slope = offset, slope

    @staticmethod
    def of(value: "Affine | Coefficient") -> "Affine":
        return value if isinstance(value, Affine) else Affine(value, 0.0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options.keys() - {"out"}:
            return NotImplemented
        if options:  # As with an array, every name for the target sees the change.
            (target,), result = options["out"], Affine.of(ufunc(*inputs))
            if not isinstance(target, Affine):
                return NotImplemented
            target.offset, target.slope = result.offset, result.slope
            return target
        if ufunc in (np.add, np.subtract, np.negative):
            parts: list[Any] = [Affine.of(value) for value in inputs]
            return Affine(ufunc(*(p.offset for p in parts)), ufunc(*(p.slope for p in parts)))
        if ufunc in (np.multiply, np.divide) and not isinstance(inputs[1], Affine):
            return Affine(ufunc(self.offset, inputs[1]), ufunc(self.slope, inputs[1]))
        if ufunc is np.multiply and not isinstance(inputs[0], Affine):
            return self * inputs[0]
        return NotImplemented

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.where and not isinstance(inputs[0], Affine):
            one, other = map(Affine.of, inputs[1:])
            offset = np.where(inputs[0], one.offset, other.offset)
            return Affine(offset, np.where(inputs[0], one.slope, other.slope))
        if function in (np.zeros_like, np.ones_like, np.full_like, np.shape):
            return function(self.offset, *inputs[1:], **options)
        return NotImplemented

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(self.offset)

    def __len__(self) -> int:
        return self.shape[0]

    def copy(self) -> "Affine":
        return Affine(self.offset, self.slope)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("An unknown has no value.")

    __bool__ = __array__


class Step:
    """Some transitions, as arrays that broadcast to `shape`.

    | field | meaning |
    |---|---|
    | `state`, `action`, `next_state` | indices |
    | `reward`, `terminated`, `gamma` | the reward, whether the episode ends here, the discount |
    | `probability`, `ratio` | π(a|s), and π(a|s)/μ(a|s) where μ is the behaviour |
    | `value`, `next_value` | the critic at s, and at s′: 0 after termination or the horizon |
    | `td_error` | reward + gamma · next_value − value |
    | `q` | the mean of reward + gamma · next_value over the action's outcomes |

    Built directly, it has just the fields that it is given.
    """

    state: Integers
    action: Integers
    next_state: Integers
    reward: Floats
    terminated: Flags
    probability: Floats
    ratio: Floats
    value: Floats
    next_value: Floats
    q: Floats
    agent: "Agent"

    def __init__(self, gamma: float, shape: tuple[int, ...], **fields: Any) -> None:
        self.gamma, self.shape = gamma, shape
        vars(self).update(fields)

    @cached_property
    def td_error(self) -> Floats:
        # The values are subtracted first, as they may be far larger than the reward.
        return self.reward + (self.gamma * self.next_value - self.value)

    def __getattr__(self, name: str) -> Any:
        if name in (*STEP_FIELDS, "agent"):
            raise AttributeError(f"A step has a field {name!r} only on a tabular model.")
        raise AttributeError(f"A step has no field {name!r}. {suggest(name, STEP_FIELDS)}")


@dataclass(frozen=True, eq=False)
class Agent:
    """The tables from which steps are filled in.

    Each has an axis of time steps, of length 1 if it is stationary. Before that it may have an axis
    of training runs. The critic is found on first use, as many estimators have none.
    """

    mdp: MDP
    pi: Floats  # (..., time_steps, S, A)
    find_values: Callable[[], Floats]  # (..., time_steps, S)
    mu: Floats | None = None  # The behaviour, where it is not pi.
    given_action_values: Floats | None = None

    @cached_property
    def ratios(self) -> Floats:
        """π/μ, and 0 for an action that the behaviour never takes."""
        if self.mu is None:
            return np.ones((1, *self.mdp.available.shape))
        return self.pi / np.where(self.mu > 0, self.mu, np.inf)

    @cached_property
    def values(self) -> Floats:
        return self.find_values()

    @cached_property
    def next_values(self) -> Floats:
        """The values one time step later. Nothing lies beyond the horizon."""
        values, horizon = self.values, self.mdp.horizon
        if not horizon:
            return values
        later = np.zeros((*values.shape[:-2], horizon, self.mdp.n_states))
        later[..., :-1, :] = values if values.shape[-2] == 1 else values[..., 1:, :]
        return later

    @cached_property
    def action_values(self) -> Floats:
        if self.given_action_values is not None:
            return self.given_action_values
        entries = self.next_values.size * self.mdp.n_actions
        require_room(entries, "The critic's Q", "Shorten the horizon, or use gae.")
        return np.ascontiguousarray(action_values(self.mdp, self.next_values))


class TabularStep(Step):
    """Each field is looked up in an agent's tables on first use."""

    def __init__(self, agent: Agent, outcomes: Integers | slice, shape: tuple[int, ...]) -> None:
        super().__init__(discount(agent.mdp), shape, agent=agent)
        self._outcomes = outcomes

    def _look_up(self, table: Floats, columns: Integers) -> Floats:
        """The entries of a (..., time_steps, columns) table."""
        raise NotImplementedError

    def everywhere(self) -> "EveryOutcome":
        """All the outcomes that these steps are among."""
        raise NotImplementedError

    def _by_pair(self, table: Floats) -> Floats:
        return self._look_up(table.reshape(*table.shape[:-2], -1), self._pair)

    def _by_outcome(self, column: NDArray[Any]) -> NDArray[Any]:
        return column[self._outcomes]

    @cached_property
    def _pair(self) -> Integers:
        return self._by_outcome(self.agent.mdp.pairs).astype(np.intp)

    @cached_property
    def state(self) -> Integers:  # type: ignore[override]
        return self._pair // self.agent.mdp.n_actions

    @cached_property
    def action(self) -> Integers:  # type: ignore[override]
        return self._pair % self.agent.mdp.n_actions

    @cached_property
    def next_state(self) -> Integers:  # type: ignore[override]
        return self._by_outcome(self.agent.mdp.outcomes.next_state).astype(np.intp)

    @cached_property
    def reward(self) -> Floats:  # type: ignore[override]
        return self._by_outcome(self.agent.mdp.outcomes.reward)

    @cached_property
    def terminated(self) -> Flags:  # type: ignore[override]
        return self._by_outcome(self.agent.mdp.stops)

    @cached_property
    def probability(self) -> Floats:  # type: ignore[override]
        return self._by_pair(self.agent.pi)

    @cached_property
    def ratio(self) -> Floats:  # type: ignore[override]
        return self._by_pair(self.agent.ratios)

    @cached_property
    def value(self) -> Floats:  # type: ignore[override]
        return self._look_up(self.agent.values, self.state)

    @cached_property
    def next_value(self) -> Floats:  # type: ignore[override]
        values = self._look_up(self.agent.next_values, self.next_state)
        if self.terminated.any():
            values *= ~self.terminated
        return values

    @cached_property
    def q(self) -> Floats:  # type: ignore[override]
        return self._by_pair(self.agent.action_values)

    @cached_property
    def possible(self) -> Flags:
        """Whether the behaviour can take each transition."""
        agent = self.agent
        return self._by_pair(agent.pi if agent.mu is None else agent.mu) > 0


class EveryOutcome(TabularStep):
    """All of a model's outcomes, at each time step up to `truncation`, and in each of `runs`.

    The shape is (time_steps, outcomes), or (runs, time_steps, outcomes). Without a horizon nothing
    depends on time, and time_steps is 1. `outcomes` keeps some of them only.
    """

    def __init__(
        self,
        agent: Agent,
        truncation: int | None,
        runs: int | None = None,
        outcomes: Integers | None = None,
    ) -> None:
        mdp = agent.mdp
        self._time_steps = min(truncation or mdp.horizon, mdp.horizon) if mdp.horizon else 1
        count = len(mdp.pairs if outcomes is None else outcomes)
        shape = (self._time_steps, count) if runs is None else (runs, self._time_steps, count)
        super().__init__(agent, slice(None) if outcomes is None else outcomes, shape)

    def _look_up(self, table: Floats, columns: Integers) -> Floats:
        return table[..., : self._time_steps, :].take(columns, axis=-1)

    def everywhere(self) -> "EveryOutcome":
        if isinstance(self._outcomes, slice):
            return self
        runs = self.shape[0] if len(self.shape) == 3 else None
        return EveryOutcome(self.agent, self._time_steps, runs)

    def mean_by_action(self, values: Coefficient) -> Floats:
        """(..., time_steps, S, A): the mean over each action's outcomes."""
        return mean_by_action(self.agent.mdp, np.broadcast_to(values, self.shape))


class SampledSteps(TabularStep):
    """Steps that were drawn, in one flat array each. `run` says which training run drew each."""

    def __init__(
        self,
        agent: Agent,
        outcomes: Integers,
        t: Integers,
        rewards: Floats,
        run: Integers | None = None,
    ) -> None:
        super().__init__(agent, outcomes.astype(np.intp), outcomes.shape)
        self._t, self._run = t, run
        vars(self).update(reward=rewards)

    def _look_up(self, table: Floats, columns: Integers) -> Floats:
        *runs, time_steps, width = table.shape
        if time_steps > 1:
            columns = columns + self._t * width
        if runs and runs[0] > 1:
            assert self._run is not None
            columns = columns + self._run * (time_steps * width)
        return table.take(columns)

    def everywhere(self) -> EveryOutcome:
        runs = None if self._run is None else len(self.agent.pi)
        return EveryOutcome(self.agent, None, runs)


def mean_by_action(mdp: MDP, by_outcome: Floats) -> Floats:
    """From (..., outcomes) to (..., S, A). It is 0 for an action that is not available."""
    available = mdp.available.ravel()
    sums = np.zeros((*by_outcome.shape[:-1], len(available)))
    starts = mdp.outcomes.first[:-1][available]
    sums[..., available] = np.add.reduceat(by_outcome * mdp.outcomes.probability, starts, axis=-1)
    return sums.reshape(*by_outcome.shape[:-1], *mdp.available.shape)
