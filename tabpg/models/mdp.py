"""The tabular model."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.display import Summary
from tabpg.errors import ModelError
from tabpg.lazy import cached_property
from tabpg.limits import within_memory
from tabpg.models import validation
from tabpg.models.immutable import ImmutableModel
from tabpg.models.inputs import Matrix, Names, columns_from_arrays, columns_from_rows
from tabpg.models.layout import Layout
from tabpg.models.outcomes import Columns, Outcomes, check_size, gather, label
from tabpg.models.validation import Descriptions, ModelOptions, Settings, Start, Terminal

if TYPE_CHECKING:
    from tabpg.formats.gymnasium.exporting import TabularEnv

_NAME_KEYS = ("state_names", "action_names")
# What `replace` carries over as it is, since no setting affects it or it needs no second check.
_CARRIED_OVER = """
    outcomes n_states n_actions available terminal pairs ends stops transitions expected_reward
    stop_probability state_names action_names layout
""".split()


class MDP(ImmutableModel):
    """A finite Markov decision process with its start and objective. It is immutable.

    Args:
        P: Transition probabilities: (S, A, S), or sparse as (S*A, S) with row s*A + a.
        R: Rewards: (S,) for the state occupied, (S, A) or (S, A, S). −∞ makes an action
            unavailable.
        gamma: The discount, from 0 to 1. It is 0.99 unless given.
        start: A state, (S,) probabilities, or a mapping of states to probabilities. It is uniform
            over the non-terminal states unless given. A state is an index or a name.
        terminal: The states in which an episode ends, as a list or as (S,) booleans.
        horizon: The most steps in an episode.
        average: Whether the objective is average reward, which has no gamma or horizon.
        observation: (S,) indices. States that share one share their policy.
        noise: The standard deviation of Gaussian noise on rewards: a number, or shaped like R.
        **descriptions: `state_names`, `action_names`, `observation_names`, the model's `name`, and
            `features`, which are (observations, A, d) or sparse as (observations*A, d).

    >>> P = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]  # stay or switch
    >>> mdp = tabpg.MDP(P, R=[0, 1], gamma=0.5, start=0)
    >>> round(tabpg.optimal(mdp).J, 6)
    1.0
    """

    outcomes: Outcomes
    n_states: int
    n_actions: int
    n_observations: int
    gamma: float
    horizon: int | None
    average: bool
    start: Floats
    observation: Integers
    offered: Flags
    """(observations, A): the actions among which a policy chooses."""
    features: validation.Features | None
    state_names: Names
    action_names: Names
    observation_names: Names
    layout: Layout | None

    json_keys = tuple(
        """name objective gamma horizon average n_states n_actions n_observations state_names
        action_names observation_names notes""".split()
    )

    def __init__(
        self,
        P: Matrix,
        R: Matrix,
        gamma: float | None = None,
        start: Start = None,
        terminal: Terminal = (),
        horizon: int | None = None,
        average: bool = False,
        observation: ArrayLike | None = None,
        *,
        noise: Matrix | None = None,
        **descriptions: Unpack[Descriptions],
    ) -> None:
        columns, n_states, n_actions = columns_from_arrays(P, R, noise)
        options = dict(descriptions, gamma=gamma, horizon=horizon, average=average)
        options.update(start=start, terminal=terminal, observation=observation)
        self._build(columns, n_states, n_actions, options)

    @classmethod
    def from_outcomes(
        cls, outcomes: Iterable[Sequence[object]], **options: Unpack[ModelOptions]
    ) -> Self:
        """A model from a list of what can happen.

        Args:
            outcomes: Rows of (state, action, next_state, probability, reward), optionally followed
                by terminated and noise. States and actions are indices or names. Repeated rows
                add, an action with no rows is unavailable, and a state with none is terminal.
            **options: The keywords of `MDP`, from `gamma` on, without `noise`.

        >>> rows = [("ready", "bet", "won", 0.6, 1), ("ready", "bet", "lost", 0.4, -1)]
        >>> tabpg.MDP.from_outcomes(rows, gamma=1).state_names
        ('ready', 'won', 'lost')
        """
        states = validation.names(options.get("state_names"), None, "state_names")
        actions = validation.names(options.get("action_names"), None, "action_names")
        columns, states, actions = columns_from_rows(outcomes, states, actions)
        n_states = len(states or ()) or int(max(columns.state.max(), columns.next_state.max())) + 1
        n_actions = len(actions or ()) or int(columns.action.max()) + 1
        options["state_names"], options["action_names"] = states, actions
        return cls.from_columns(columns, n_states, n_actions, **options)

    @classmethod
    def from_columns(
        cls, columns: Columns, n_states: int, n_actions: int, **options: Unpack[ModelOptions]
    ) -> Self:
        """A model from outcomes held as arrays, which is what readers and generators produce.

        >>> forest = tabpg.load("forest")
        >>> tabpg.MDP.from_columns(forest.columns, 3, 2, **forest.options) == forest
        True
        """
        model = cls.__new__(cls)
        model._build(columns, n_states, n_actions, dict(options))
        return model

    def replace(self, **changes: Unpack[Settings]) -> Self:
        """The same outcomes with other settings: any keyword of `MDP` but `terminal` and `noise`.

        `average=True` lifts the horizon, and a `gamma` or a `horizon` ends average reward.

        >>> tabpg.load("forest").replace(gamma=1, horizon=10).objective
        'horizon 10, gamma = 1'
        """
        changed = validation.with_consequences(changes)
        stale = {*changed, "gamma"} if changed.get("average") else changed
        changed.setdefault("notes", self._notes_without(stale))
        model = type(self).__new__(type(self))
        vars(model).update({key: vars(self)[key] for key in _CARRIED_OVER if key in vars(self)})
        model._configure(self._settings | changed)
        return model

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that, with `columns`, rebuild this model."""
        return self._settings | {"gamma": None} if self.average else self._settings

    @property
    def _settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in validation.DEFAULTS}

    @property
    def columns(self) -> Columns:
        """The outcomes, one per row."""
        _, probability, next_state, reward, terminated, noise = self.outcomes
        state, action = np.divmod(self.pairs, self.n_actions)
        spread = noise if len(noise) else 0.0
        return Columns(state, action, next_state, probability, reward, terminated, spread)

    @within_memory
    def _build(
        self, columns: Columns, n_states: int, n_actions: int, given: dict[str, Any]
    ) -> None:
        check_size(n_states, n_actions)
        validation.refuse_discounted_average(given.get("gamma"), given.get("average", False))
        options = validation.DEFAULTS | given
        if options["gamma"] is None:
            options["gamma"] = validation.DEFAULT_GAMMA
        states = validation.names(options["state_names"], n_states, "state_names")
        actions = validation.names(options["action_names"], n_actions, "action_names")
        terminal = validation.terminal_mask(options.pop("terminal", None), n_states, states)
        outcomes, notes = gather(columns, terminal, n_actions, states, actions)
        if not len(outcomes.probability):
            raise ModelError("Every state is terminal. At least one must have an action.")
        names = {"state_names": states, "action_names": actions}
        vars(self).update(names, outcomes=outcomes, n_states=n_states, n_actions=n_actions)
        options.update(names, notes=(*validation.note_lines(options["notes"]), *notes))
        self._configure(options)

    def _configure(self, options: dict[str, Any]) -> None:
        """Check and store every setting. Names and a layout that are already stored pass."""
        validation.refuse_unknown(options, validation.DEFAULTS)
        options["gamma"], options["horizon"], options["average"] = validation.objective(
            options["gamma"], options["horizon"], options["average"]
        )
        for key, count in zip(_NAME_KEYS, (self.n_states, self.n_actions), strict=True):
            if options[key] is not getattr(self, key):
                options[key] = validation.names(options[key], count, key)
        if (layout := options["layout"]) is not None and layout is not vars(self).get("layout"):
            if not isinstance(layout, Layout):
                raise ModelError(f"layout is a {type(layout).__name__}. For a map, use tabpg.grid.")
            layout.check(self.n_states, self.n_actions)
        states = options["state_names"]
        start, notes = validation.start_distribution(options["start"], self.terminal, states)
        seen = validation.observation_indices(options["observation"], self.n_states)
        given = validation.names(options["observation_names"], None, "observation_names")
        count = max(int(seen.max()) + 1, len(given or ()))
        options["observation_names"] = validation.names(given, count, "observation_names")
        offered = validation.offered_actions(self.available, ~self.ends, seen, count, states)
        if options["features"] is not None:
            options["features"] = validation.feature_table(options["features"], ModelError)
            validation.check_feature_shape(options["features"], offered.shape, ModelError)
        options["name"] = str(options["name"])
        options["notes"] = (*validation.note_lines(options["notes"]), *notes)
        options.update(start=start, observation=seen, n_observations=count, offered=offered)
        vars(self).update(options)

    @cached_property
    def available(self) -> Flags:
        """(S, A): which actions each state has."""
        return frozen(np.diff(self.outcomes.first).reshape(self.n_states, -1) > 0, bool)

    @cached_property
    def terminal(self) -> Flags:
        """(S,): the states with no actions."""
        return frozen(~self.available.any(axis=1), bool)

    @cached_property
    def pairs(self) -> Integers:
        """Each outcome's s*A + a."""
        counts = np.diff(self.outcomes.first)
        return frozen(np.repeat(np.arange(len(counts), dtype=np.int32), counts), np.int32)

    @cached_property
    def outcome_states(self) -> Integers:
        """The state that each outcome leaves."""
        return frozen(self.pairs // self.n_actions, np.int32)

    @cached_property
    def ends(self) -> Flags:
        """(S,): where an episode is over. Terminal states, and unpaid ones that can't be left."""
        state = self.pairs // self.n_actions
        matters = (self.outcomes.next_state != state) | (self.outcomes.reward != 0)
        if len(self.outcomes.noise):
            matters |= self.outcomes.noise != 0
        over = np.ones(self.n_states, bool)
        over[state[matters]] = False
        return frozen(over, bool)

    @cached_property
    def live_actions(self) -> Flags:
        """(S, A): the available actions of the states in which an episode goes on."""
        return frozen(self.available & ~self.ends[:, None], bool)

    @cached_property
    def stops(self) -> Flags:
        """Whether each outcome ends the episode, by its own flag or by the state that it enters."""
        return frozen(self.outcomes.terminated | self.ends[self.outcomes.next_state], bool)

    @cached_property
    def transitions(self) -> sp.csr_array:
        """(S*A, S): the probability of going on in each state. A row lacks what ends episodes."""
        first, probability, next_state, *_ = self.outcomes
        going = ~self.stops
        starts = np.concatenate([[0], np.cumsum(going)])[first].astype(np.int32)
        shape = (self.n_states * self.n_actions, self.n_states)
        return sp.csr_array((probability[going], next_state[going], starts), shape=shape)

    @cached_property
    def expected_reward(self) -> Floats:
        """(S, A), and 0 for an unavailable action."""
        return self.expectation(self.outcomes.reward)

    @cached_property
    def stop_probability(self) -> Floats:
        """(S, A): the chance that the step is the episode's last, whatever the horizon."""
        return self.expectation(self.stops)

    @cached_property
    def live_start(self) -> Floats:
        """`start` without the states in which an episode is over before its first step."""
        return frozen(np.where(self.ends, 0.0, self.start))

    @cached_property
    def fully_observed(self) -> bool:
        """Whether each state is its own observation, under the same index."""
        identity = np.arange(self.n_observations)
        return bool(np.array_equal(self.observation, identity))

    def expectation(self, per_outcome: Floats | Flags) -> Floats:
        """(S, A): the mean of a quantity that is given for each outcome."""
        sums = np.bincount(self.pairs, self.outcomes.probability * per_outcome, self.available.size)
        return frozen(sums.reshape(self.available.shape))

    @property
    def objective(self) -> str:
        return validation.describe_objective(self.gamma, self.horizon, self.average)

    def state_name(self, state: int) -> str:
        return self.state_names[state] if self.state_names else str(state)

    def action_name(self, action: int) -> str:
        return self.action_names[action] if self.action_names else str(action)

    def observation_name(self, observation: int) -> str:
        if self.observation_names:
            return self.observation_names[observation]
        return self.state_name(observation) if self.fully_observed else str(observation)

    @property
    def table_names(self) -> dict[str, Names]:
        """The names, if any, of the rows and then the columns of a table of parameters."""
        rows = self.observation_names or (self.state_names if self.fully_observed else None)
        return {"observation_names": rows, "action_names": self.action_names}

    def quote_state(self, state: int) -> str:
        """A state as an error message refers to it."""
        return label(self.state_names, state)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the dynamics, objective, features and names; not of `name` or `notes`."""
        features = self.features
        if isinstance(features, sp.csr_array):
            tables = [features.data, features.indices.astype(int), features.indptr.astype(int)]
            tables.append(np.array(features.shape, int))
        else:
            tables = [] if features is None else [features]
        arrays: list[Any] = [*self.outcomes, self.start, self.observation, *tables]
        scalars = [self.n_actions, self.objective, self.gamma, [array.shape for array in arrays]]
        names = [self.state_names, self.action_names, self.observation_names]
        digest = hashlib.sha256(repr([scalars, names]).encode())
        for array in arrays:
            digest.update(array.data)
        return digest.hexdigest()

    def summary(self) -> Summary:
        rewards = self.outcomes.reward
        actions = self.action_names or ()
        listed = ", ".join(actions) if 0 < len(actions) <= 12 else f"{self.n_actions:,}"
        rows = [
            ("states", f"{self.n_states:,}, of which {self.ends.sum():,} end the episode"),
            ("actions", listed),
            ("observations", "the state" if self.fully_observed else f"{self.n_observations:,}"),
            ("outcomes", f"{len(rewards):,}"),
            ("rewards", f"{rewards.min():g} to {rewards.max():g}"),
            ("start states", f"{np.count_nonzero(self.start):,}"),
        ]
        if len(self.outcomes.noise):
            rows.append(("reward noise", f"standard deviation up to {self.outcomes.noise.max():g}"))
        if self.features is not None:
            rows.append(("features", f"{self.features.shape[-1]:,}"))
        return Summary(self.title, ("property", "value"), rows, self.notes)

    def to_gymnasium(self) -> "TabularEnv":
        """The model as a Gymnasium environment, whose time limit is the horizon.

        >>> tabpg.chain(3).to_gymnasium().reset(seed=0)[0]
        0
        """
        from tabpg.formats.gymnasium.exporting import TabularEnv

        return TabularEnv(self)

    def __getstate__(self) -> tuple[Outcomes, int, int, dict[str, Any]]:
        """Derived tables stay behind, as they are larger than the model and quick to rebuild."""
        return self.outcomes, self.n_states, self.n_actions, self._settings

    def __setstate__(self, state: tuple[Outcomes, int, int, dict[str, Any]]) -> None:
        """Pickle makes arrays writable, for which every kernel would compile again."""
        arrays, n_states, n_actions, options = state
        outcomes = Outcomes(*(frozen(array, array.dtype) for array in arrays))
        vars(self).update(options, outcomes=outcomes, n_states=n_states, n_actions=n_actions)
        self._configure(dict(options))
