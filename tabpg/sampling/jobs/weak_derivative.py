"""The job that runs the weak derivative: walk trunks, split them, and walk the branches."""

from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers, frozen
from tabpg.episodes.enumeration import Episodes
from tabpg.estimators.options import sampled_steps, stopped_geometrically
from tabpg.estimators.problem import TabularProblem
from tabpg.estimators.weak_derivative import WeakDerivative
from tabpg.jit import inner_kernel, kernel
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.job import Job
from tabpg.sampling.stages.accumulate import Sums
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.coupled_tables import CoupledRuns, PerturbedPolicy, make_coupled_model
from tabpg.sampling.stages.coupled_walk import STEP_COST, run_episodes
from tabpg.sampling.stages.project import Projector, ScoreIndex
from tabpg.sampling.stages.project_scores import policy_projector
from tabpg.sampling.stages.random import child_key, draw, seed_key, uniform
from tabpg.sampling.stages.walk import draw_episodes, end_to_end, make_walker

_TRUNK_STREAM, _SPLIT_STREAM = 0, 1
_PILOT_ESTIMATES = 16


class Splitter(NamedTuple):
    """Tables with a row per (time step, observation). Over a row's pairs of different actions,

    Σ Q ∇π = mass / 2 · E[(Q(a⁺) − Q(a⁻)) (e(a⁺) − e(a⁻))], where a⁺ follows `shares` and a⁻
    follows `centre` among the other actions.
    """

    centre: Floats
    shares: Floats
    mass: Floats
    states: Integers  # Of each outcome of the trunk's model.
    observation: Integers
    time_stride: int
    common: bool


def weak_job(problem: TabularProblem, estimator: WeakDerivative, variance: bool) -> Job:
    mdp, policy = problem.mdp, problem.policy
    every = estimator.splits == "all"
    truncation = sampled_steps(estimator.around(problem).truncation, mdp.gamma)
    stopped = stopped_geometrically(policy) if mdp.gamma < 1 else policy
    walker = make_walker(stopped, truncation)
    model = make_coupled_model(mdp, truncation, make_walker(policy, truncation).mean_steps)
    splitter = _splitter(stopped, estimator.common)
    perturbed = PerturbedPolicy(
        frozen(policy.probabilities.ravel()), logits=False, time_stride=splitter.time_stride
    )
    no_shift = frozen(np.zeros(perturbed.base.size))
    splits = walker.mean_steps if every else 1.0
    projector = _branch_projector(policy, 2 * splits, variance)

    def branches(key: uint64, first: int, count: int, every: bool) -> tuple[Episodes, int, int]:
        """Each estimate's branches as weighted steps; then the steps of trunks and of branches."""
        trunks = draw_episodes(walker, uint64(child_key(key, _TRUNK_STREAM)), first, count)
        offsets, masses, keys, states, times, actions = _split(splitter, trunks, key, first, every)
        runs = CoupledRuns(
            keys,
            pool=no_shift,
            offsets=np.zeros(len(keys), np.int64),
            amounts=np.zeros(len(keys)),
            states=frozen(states, np.int64),
            times=frozen(times, np.int64),
            actions=frozen(actions, np.int64),
        )
        returns = np.empty(len(keys))
        steps = run_episodes(model, perturbed, runs, returns)
        weights = np.outer(masses * (returns[::2] - returns[1::2]), [0.5, -0.5]).ravel()
        rows = ((policy.time_steps > 1) * times * mdp.n_states + states) * mdp.n_actions + actions
        return Episodes(offsets, rows.astype(uint32), weights), len(trunks.outcomes), steps

    def add(key: uint64, first: int, count: int, sums: Sums) -> int:
        weighted, trunk_steps, steps = branches(key, first, count, every)
        projector.add(sums, end_to_end(weighted), weighted.rewards)
        return trunk_steps + steps

    later = splits * branches(seed_key(0), 0, _PILOT_ESTIMATES, False)[2] / _PILOT_ESTIMATES
    cost = walker.mean_steps + STEP_COST * later + 8 * splits + projector.cost(2 * splits)
    return Job(add, projector, walker.mean_steps + later, cost)


def _splitter(policy: BoundPolicy, common: bool) -> Splitter:
    mdp = policy.mdp
    centre, slope = (table.reshape(-1, mdp.n_actions) for table in (policy.centre, policy.slope))
    # The other actions' sum is 1 − centre without the cancellation.
    others = np.zeros(centre.shape)
    others[:, 1:] += centre.cumsum(axis=1)[:, :-1]
    others[:, :-1] += centre[:, ::-1].cumsum(axis=1)[:, -2::-1]
    return Splitter(
        centre=frozen(centre),
        shares=frozen(slope * others),
        mass=frozen((slope * others).sum(axis=1)),
        states=frozen(mdp.outcome_states, np.int32),
        observation=frozen(mdp.observation, np.int32),
        time_stride=mdp.n_observations if policy.time_steps > 1 else 0,
        common=common,
    )


def _branch_projector(policy: BoundPolicy, steps: float, variance: bool) -> Projector:
    """Projects (time step, state, action) to eₐ − centre, which exists even where π is 0."""
    projector = policy_projector(policy.unscaled, steps, variance)
    by_pair = projector.index.rows.take(policy.mdp.outcomes.first[:-1], mode="clip")
    rows = np.add.outer(np.arange(policy.time_steps) * projector.index.time_stride, by_pair)
    projector.index = ScoreIndex(frozen(rows.ravel(), uint32), time_stride=0)
    return projector


class _Branches(NamedTuple):
    """Two for each split. Those of estimate i lie from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: NDArray[np.int64]
    masses: Floats  # One for each split.
    keys: Words
    states: Integers
    times: Integers
    actions: Integers


@kernel
def _split(splitter: Splitter, trunks: Episodes, key: uint64, first: int, every: bool) -> _Branches:
    """Where each trunk splits. One split alone is drawn by its mass, and stands for them all."""
    count, mass = len(trunks.offsets) - 1, splitter.mass
    room = len(trunks.outcomes) if every else count
    offsets, masses = np.zeros(count + 1, np.int64), np.empty(room)
    keys, states = np.empty(2 * room, uint64), np.empty(2 * room, np.int64)
    times, actions = np.empty(2 * room, np.int64), np.empty(2 * room, np.int64)
    rows, filled = np.empty(len(trunks.outcomes), np.int64), 0
    split_key = child_key(key, _SPLIT_STREAM)
    for i in range(count):
        begin, length = trunks.offsets[i], trunks.offsets[i + 1] - trunks.offsets[i]
        own, total = child_key(split_key, first + i), 0.0
        for t in range(length):
            at = uint64(begin + t)
            state = uint32(splitter.states[trunks.outcomes[at]])
            rows[at] = t * splitter.time_stride + splitter.observation[state]
            total += mass[uint64(rows[at])]
        target, passed = uniform(draw(own, 0)) * total, 0.0
        for t in range(length):
            row = uint64(rows[uint64(begin + t)])
            passed += mass[row]
            if not (mass[row] > 0 if every else passed > target):
                continue
            here = child_key(own, t + 1)
            plus = _pick(splitter.shares, row, -1, uniform(draw(here, 0)))
            minus = _pick(splitter.centre, row, plus, uniform(draw(here, 1)))
            masses[filled // 2] = mass[row] if every else total
            for side in range(2):
                keys[filled] = child_key(here, 2 + (0 if splitter.common else side))
                states[filled] = splitter.states[trunks.outcomes[begin + t]]
                times[filled], actions[filled] = t, minus if side else plus
                filled += 1
            if not every:
                break
        offsets[i + 1] = filled
    return _Branches(
        offsets,
        masses[: filled // 2],
        keys[:filled],
        states[:filled],
        times[:filled],
        actions[:filled],
    )


@inner_kernel()
def _pick(table: Floats, row: uint64, barred: int, chance: float) -> int:
    """A column of the row, in proportion to its entry, but never `barred`."""
    total = passed = 0.0
    for action in range(table.shape[1]):
        total += table[row, action] * (action != barred)
    chosen = 0
    for action in range(table.shape[1]):
        weight = table[row, action] * (action != barred)
        chosen = action if (weight > 0) & (passed <= chance * total) else chosen
        passed += weight
    return chosen
