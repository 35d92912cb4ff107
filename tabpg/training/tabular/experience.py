"""The episodes of many runs on a tabular model, and sums over their steps."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tabpg.arrays import Flags, Floats, Integers, frozen
from tabpg.episodes.group_weights import episode_returns
from tabpg.errors import TooLargeError
from tabpg.estimators.step import Agent, Coefficients, EveryOutcome, Step, TabularStep
from tabpg.exact.lengths import expected_steps
from tabpg.exact.one_step import discount, tables
from tabpg.lazy import cached_property
from tabpg.limits import MAX_MEAN_STEPS
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.stages.walk import NO_CUT
from tabpg.sampling.stages.weigh import NOTHING
from tabpg.training.iterates import Experience, Request, Rollouts, StepInputs
from tabpg.training.tabular import passes
from tabpg.training.tabular.tables import TabularIterates
from tabpg.training.tabular.walk import (
    Bounds,
    Indices,
    alias_model,
    reward_noise,
    start_slots,
    walk,
)

# Where nothing cuts episodes, a run stops once one has grown this long, and this many times as
# long as their mean at the start.
LEAST_STEP_LIMIT, GROWTH_LIMIT = 100_000, 200
# The longest of a batch's episodes is seldom more than this many times their mean.
LONGEST_PER_MEAN = 8


def step_limit(mean_steps: float) -> int:
    return math.ceil(max(LEAST_STEP_LIMIT, min(GROWTH_LIMIT * mean_steps, 4 * MAX_MEAN_STEPS)))


class TabularRollouts(Rollouts[TabularIterates]):
    """Episodes of the model to which `drawing`, the first behaviour, is bound."""

    def __init__(self, drawing: BoundPolicy, truncation: int | None) -> None:
        self.mdp = mdp = drawing.mdp
        self.mean_steps = max(expected_steps(drawing, truncation), 1.0)
        if self.mean_steps > MAX_MEAN_STEPS:
            raise TooLargeError(
                f"An episode would last {self.mean_steps:.3g} steps on average, and the limit is "
                f"{MAX_MEAN_STEPS:,}. Set a shorter horizon or max_steps, or lower gamma."
            )
        self.truncation = truncation or NO_CUT
        self.limit = NO_CUT if truncation else step_limit(self.mean_steps)
        self.model, self._starts = alias_model(mdp), start_slots(mdp.start[None])
        room = math.ceil(LONGEST_PER_MEAN * self.mean_steps)
        self._bounds = Bounds(self.mean_steps, room, self.truncation, self.limit)
        states, actions = np.divmod(mdp.pairs, mdp.n_actions)
        self.every_outcome = frozen(np.arange(len(states)), np.uint32)
        self.moves = passes.Moves(
            rewards=mdp.outcomes.reward,
            states=frozen(states, np.uint32),
            choices=frozen(mdp.observation[states] * mdp.n_actions + actions, np.uint32),
            next_states=frozen(mdp.outcomes.next_state, np.uint32),
            stops=mdp.stops,
            gamma=float(discount(mdp)),
            horizon=mdp.horizon or NO_CUT,
        )

    def draw(
        self, behaviour: TabularIterates, request: Request, starts: Floats | None = None
    ) -> "TabularExperience":
        """`starts` is (runs, S), in place of the model's own start."""
        slots = self._starts if starts is None else start_slots(starts)
        offsets, outcomes, too_long = walk(
            self.model, behaviour.by_state, slots, request, self._bounds
        )
        return TabularExperience(self, request, offsets, outcomes, too_long)

    def draw_pooled(
        self,
        inputs: StepInputs[TabularIterates],
        request: Request,
        plain: passes.PlainRecursion,
        baselines: Floats | None,
    ) -> tuple["TabularExperience", Floats]:
        """`draw`, and `pooled` for a plain recursion's weights, which are never stored."""
        table = _choices_table(inputs.policies)
        offsets, outcomes, too_long = passes.walk_and_pool(
            self.model,
            inputs.behaviour.by_state,
            self._starts,
            request,
            self._bounds,
            self.moves,
            plain,
            self.mdp.outcomes.noise if len(self.mdp.outcomes.noise) else None,
            _by_run(inputs.find_values()) if plain.has_critic else None,
            None if baselines is None else _by_run(baselines),
            table,
        )
        return TabularExperience(self, request, offsets, outcomes, too_long), table


@dataclass(eq=False)
class TabularExperience(Experience[TabularIterates]):
    rollouts: TabularRollouts
    request: Request
    offsets: NDArray[np.int64]
    outcomes: Indices
    too_long: Flags

    @cached_property
    def rewards(self) -> Floats:  # type: ignore[override]
        rewards = self.look_up(self.rollouts.moves.rewards, self.rollouts.every_outcome)
        return rewards + self._noise if len(self._noise) else rewards

    @cached_property
    def _noise(self) -> Floats:
        spreads = self.rollouts.mdp.outcomes.noise
        if not len(spreads):
            return np.empty(0)
        return reward_noise(spreads, self.request, self.offsets, self.outcomes)

    @property
    def paths(self) -> passes.Paths:
        return passes.Paths(self.offsets, self.outcomes, self.request.episodes)

    def agent(self, inputs: StepInputs[TabularIterates]) -> Agent:
        mu = None if inputs.behaviour is inputs.policies else inputs.behaviour.by_state
        pi = inputs.policies.by_state
        return Agent(self.rollouts.mdp, pi, inputs.find_values, mu, inputs.action_values)

    def coefficients(
        self, recursion: Callable[[Step], Coefficients], inputs: StepInputs[TabularIterates]
    ) -> tuple[Coefficients, Integers]:
        mdp, runs = self.rollouts.mdp, len(self.request.keys)
        outcomes = len(mdp.pairs)
        few_outcomes = outcomes <= self.request.episodes * self.rollouts.mean_steps
        if mdp.horizon or len(mdp.outcomes.noise) or not few_outcomes:
            return recursion(_DrawnSteps(self, inputs)), self.every_column
        step = EveryOutcome(self.agent(inputs), None, runs)
        *parts, all_actions = recursion(step)
        # Equal parts stay one object, by which the weighing knows them.
        flat = {
            id(part): np.broadcast_to(part, step.shape).ravel() if np.ndim(part) else part
            for part in parts
        }
        firsts = np.arange(runs, dtype=np.uint32) * np.uint32(outcomes)
        columns = self.outcomes + np.repeat(firsts, self.steps_per_run)
        return Coefficients._make([*(flat[id(part)] for part in parts), all_actions]), columns

    def advantages(self, inputs: StepInputs[TabularIterates], lam: float) -> Floats:
        moves, out = self.rollouts.moves, np.empty(len(self.outcomes))
        decay, critic = float(moves.gamma * lam), _by_run(inputs.find_values())
        passes.lambda_returns(
            self.paths, moves, decay, critic, None, self._noise, out, NOTHING, None
        )
        return out

    def returns(self) -> tuple[Floats, Floats]:
        """What `episode_returns` gives."""
        moves = self.rollouts.moves
        if not len(self._noise):
            return episode_returns(self.offsets, moves.rewards, moves.gamma, self.outcomes)
        return episode_returns(self.offsets, self.rewards, moves.gamma)

    def look_up(self, table: Floats, columns: Integers) -> Floats:
        """(steps,): from a ([runs,] [time_steps,] width) table, and each outcome's column."""
        entries = np.empty(len(self.outcomes))
        passes.look_up(self.paths, frozen(columns, np.uint32), _by_run(table), entries)
        return entries

    def at_states(self, values: Floats) -> Floats:
        return self.look_up(values, self.rollouts.moves.states)

    def by_state(self, weights: Floats, time_steps: int) -> Floats:
        """(runs, time_steps, S): the steps' weights, summed by state."""
        table = np.zeros((len(self.request.keys), time_steps, self.rollouts.mdp.n_states))
        passes.add_up(self.paths, self.rollouts.moves.states, frozen(weights), table, False)
        return table

    def visits(self, time_steps: int) -> Floats:
        """`by_state`, with a weight of 1 for each step."""
        table = np.zeros((len(self.request.keys), time_steps, self.rollouts.mdp.n_states))
        ones = np.ones(len(self.offsets) - 1)
        passes.add_episodes(self.paths, self.rollouts.moves.states, ones, table)
        return table

    def after_cuts(self, values: Floats) -> Floats:
        """(episodes,): the (runs, S) values where each episode was cut, or 0 if it ended."""
        mdp, tails = self.rollouts.mdp, np.zeros(len(self.offsets) - 1)
        used = np.flatnonzero(np.diff(self.offsets))
        last = self.outcomes[self.offsets[used + 1] - 1]
        reached = values[used // self.request.episodes, mdp.outcomes.next_state[last]]
        tails[used] = np.where(mdp.stops[last], 0.0, reached)
        return tails

    def pooled(self, weights: Floats, policies: TabularIterates) -> Floats:
        table = _choices_table(policies)
        passes.add_up(self.paths, self.rollouts.moves.choices, frozen(weights), table, False)
        return table

    def pooled_by_sign(self, weights: Floats, policies: TabularIterates) -> tuple[Floats, Floats]:
        table = _choices_table(policies, copies=2)
        passes.add_up(self.paths, self.rollouts.moves.choices, frozen(weights), table, True)
        width = table.shape[2] // 2
        return table[..., :width].copy(), table[..., width:].copy()

    def pooled_episodes(self, weights: Floats, policies: TabularIterates) -> Floats:
        """`pooled`, where every step has its episode's weight."""
        table = _choices_table(policies)
        passes.add_episodes(self.paths, self.rollouts.moves.choices, weights, table)
        return table

    def ratios(self, top: TabularIterates, bottom: TabularIterates) -> Floats:
        ratios = top.stack.probabilities / bottom.divisors
        return ratios.reshape(*ratios.shape[:2], -1)

    def sum_scores(self, policies: TabularIterates, pooled: Floats) -> Floats:
        return policies.sum_scores(pooled)


def _by_run(table: Floats) -> Floats:
    return frozen(np.array(table, copy=None, ndmin=3))


def _choices_table(policies: TabularIterates, copies: int = 1) -> Floats:
    runs, time_steps, observations, actions = policies.stack.probabilities.shape
    return np.zeros((runs, time_steps, copies * observations * actions))


class _DrawnSteps(TabularStep):
    """Each number is looked up in one compiled pass, with no array of indices on the way."""

    def __init__(self, episodes: TabularExperience, inputs: StepInputs[TabularIterates]) -> None:
        super().__init__(episodes.agent(inputs), episodes.outcomes, episodes.outcomes.shape)
        self._episodes, self._inputs = episodes, inputs

    def everywhere(self) -> EveryOutcome:
        return EveryOutcome(self.agent, None, len(self.agent.pi))

    def _by_pair(self, table: Floats) -> Floats:
        return self._episodes.look_up(table.reshape(*table.shape[:-2], -1), self.agent.mdp.pairs)

    @cached_property
    def reward(self) -> Floats:  # type: ignore[override]
        return self._episodes.rewards

    @cached_property
    def td_error(self) -> Floats:
        return self._episodes.advantages(self._inputs, lam=0.0)

    @cached_property
    def q(self) -> Floats:  # type: ignore[override]
        agent, episodes = self.agent, self._episodes
        steps = episodes.request.episodes * episodes.rollouts.mean_steps
        few_pairs = (agent.mdp.horizon or 1) * agent.mdp.available.size <= steps
        if few_pairs or agent.given_action_values is not None:
            return self._by_pair(agent.action_values)
        values, q = _by_run(agent.values), np.empty(self.shape)
        passes.action_values(episodes.paths, tables(agent.mdp), agent.mdp.pairs, values, q)
        return q

    @cached_property
    def value(self) -> Floats:  # type: ignore[override]
        return self._episodes.at_states(self.agent.values)

    @cached_property
    def next_value(self) -> Floats:  # type: ignore[override]
        mdp, episodes = self.agent.mdp, self._episodes
        values = episodes.look_up(self.agent.next_values, mdp.outcomes.next_state)
        last = episodes.offsets[1:][np.diff(episodes.offsets) > 0] - 1
        values[last[mdp.stops[episodes.outcomes[last]]]] = 0.0
        return values
