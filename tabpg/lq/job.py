"""The four stages on a linear-quadratic model. Weighing and accumulating are the tabular ones."""

import math
from typing import NamedTuple

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers, frozen
from tabpg.estimators.base import Estimator
from tabpg.estimators.neighbourhood import Design
from tabpg.estimators.perturbation import Perturbation
from tabpg.estimators.problem import Problem
from tabpg.estimators.recursion import RewardSlopes
from tabpg.estimators.step import Coefficients
from tabpg.jit import ZERO, inner_kernel, kernel
from tabpg.lq.estimators import LQRecursion, TermKind, lq_recursion
from tabpg.lq.policies import BoundLinear
from tabpg.lq.truncation import safe_steps
from tabpg.lq.walk import (
    LinearWalker,
    combine,
    controls_of,
    evaluate,
    lanes_for,
    make_linear_walker,
    new_controls,
    new_frames,
    new_rows,
    set_controls,
    square_root,
    triangular,
    walk_frames,
    walk_returns,
)
from tabpg.models.lq import LQ
from tabpg.sampling.job import Job
from tabpg.sampling.jobs.perturbation import Simulator, perturbation_job, windows
from tabpg.sampling.stages.accumulate import Accumulator, Sums, add_rows
from tabpg.sampling.stages.coupled_tables import CoupledRuns
from tabpg.sampling.stages.random import child_key, draw, uniform
from tabpg.sampling.stages.weigh import Weighing, make_weighing, weigh


class LinearTables(NamedTuple):
    """A recursion as matrices and quadratic forms on a frame's rows, empty where it has none."""

    weighing: Weighing  # No table could hold the terms, so all of each is passed as an input.
    trust: float  # The share of the next step's value that goes into a term.
    truncation: int
    survival: float
    rewards: Floats
    values: Floats
    last_values: Floats
    noise_score: Floats  # (m, width): ∇ₐ log p(s′|s,a), for a deterministic policy.
    reward_slope: Floats  # (m, width): ∇ₐ r, likewise.


def lq_job(problem: Problem[LQ, BoundLinear], estimator: Estimator) -> Job:
    if isinstance(estimator, Perturbation):
        design = estimator.design_on(problem)
        return perturbation_job(design, estimator, _simulator(problem.policy, design))
    recursion, policy = lq_recursion(problem, estimator), problem.policy
    walker = make_linear_walker(policy)
    tables, own = linear_tables(recursion, walker), controls_of(walker, policy.theta[None])[0]

    def add(key: uint64, first: int, count: int, sums: Sums) -> int:
        rows = np.empty((count, policy.size))
        steps = lq_estimates(walker, tables, own, key, first, rows)
        add_rows(sums, rows)
        return steps

    steps = min(
        tables.truncation, 1 / (1 - recursion.survival) if recursion.survival < 1 else math.inf
    )
    # Counted low, so that a call has enough episodes to fill its lanes.
    cost = steps * (0.5 + walker.dynamics.size / 64) + policy.size
    return Job(add, Accumulator((policy.size,)), steps, cost, notes=recursion.notes)


def _simulator(policy: BoundLinear, design: Design) -> Simulator:
    theta, walker = policy.theta, make_linear_walker(policy)
    steps = design.around.truncation or safe_steps(policy, theta + design.extremes.toarray())

    def returns(runs: CoupledRuns) -> tuple[Floats, int]:
        thetas = theta + runs.amounts[:, None] * windows(runs.pool, runs.offsets, len(theta))
        found = np.empty(len(thetas))
        walk_returns(walker, controls_of(walker, thetas), runs.keys, steps, found)
        return found, len(found) * steps

    return Simulator(returns, steps, len(theta) + steps * (1 + walker.dynamics.size / 32))


def linear_tables(recursion: LQRecursion, walker: LinearWalker) -> LinearTables:
    lq = recursion.policy.mdp
    n, m = lq.B.shape
    drawn = n + 1 + m

    def on_frame(forms: Floats | None) -> Floats:
        if forms is None:
            return frozen(np.empty((0, 0, 0)))
        order = np.r_[:n, -1, n : forms.shape[-1] - 1]
        return frozen(triangular(forms[:, order][:, :, order]))

    score, slope = np.zeros((2, m, walker.dynamics.shape[1]))
    if not recursion.policy.stds:
        score[:, drawn:] = np.linalg.solve(square_root(lq.noise), lq.B).T
        slope[:, n + 1 : drawn] = -2 * lq.R
    no_term, whole_term = 0.0, RewardSlopes(term=1.0, first_term=1.0)
    coefficients = Coefficients(
        no_term, recursion.decay, no_term, recursion.decay, recursion.discount
    )
    payoffs = recursion.payoffs
    return LinearTables(
        make_weighing(coefficients, whole_return=recursion.whole_return, slopes=whole_term),
        # A sum of TD errors is the λ-return, whose terms are r + (γ − decay) V′, less V.
        float(recursion.gamma - recursion.decay) if recursion.term is TermKind.TD_ERROR else 0.0,
        recursion.sampled_steps(),
        recursion.survival,
        walker.reward if payoffs is None else on_frame(payoffs),
        on_frame(recursion.values),
        on_frame(recursion.last_values),
        frozen(score),
        frozen(slope),
    )


@kernel
def lq_estimates(
    walker: LinearWalker,
    tables: LinearTables,
    policy: Floats,
    key: uint64,
    first: int,
    rows: Floats,
) -> int:
    """Write an estimate into each row, for episodes `first` on. Returns their steps.

    `policy` is what `controls_of` gives for one theta.
    """
    count, width = len(rows), walker.dynamics.shape[1]
    if not count:
        return 0
    lengths = stopping_steps(tables.survival, tables.truncation, key, first, count)
    order = _longest_first(lengths)
    room = min(lengths[order[0]], tables.truncation)
    lanes = lanes_for(walker, count, room)
    frames, controls = new_frames(walker, room, lanes), new_controls(walker, lanes)
    for lane in range(lanes):
        set_controls(policy, controls, lane)
    keys, offsets = np.empty(lanes, uint64), np.zeros(lanes + 1, np.int64)
    by_lane, flat = new_rows(room, lanes), np.empty((4, room * lanes))
    weights, last_values, total = flat[2], flat[3], 0
    columns = np.zeros(room * lanes, np.uint32)
    for done in range(0, count, lanes):
        episodes = order[done : done + lanes]
        used = len(episodes)
        for lane in range(used):
            keys[lane] = child_key(key, first + episodes[lane])
            offsets[lane + 1] = offsets[lane] + min(lengths[episodes[lane]], tables.truncation)
        bounds, steps = offsets[: used + 1], offsets[1]
        walk_frames(walker, controls, keys[:used], steps, frames)
        rewards = _end_to_end(tables.rewards, frames, width, bounds, by_lane, flat[0])
        values = _end_to_end(tables.values, frames, width, bounds, by_lane, flat[1])
        valued = used if len(tables.last_values) else 0
        if valued:
            evaluate(tables.last_values, steps, frames, steps * width, used, by_lane, ZERO)
        for lane in range(valued):
            last_values[lane] = (
                by_lane[0, lane] if lengths[episodes[lane]] > tables.truncation else 0.0
            )
        if tables.trust:
            _add_next_values(tables.trust, bounds, values, last_values, rewards)
        begins, ends, tails = bounds[:-1], bounds[1:], last_values[:valued]
        weigh(tables.weighing, begins, ends, columns, rewards, values, tails, weights)
        _side_by_side(weights, bounds, by_lane)
        _project(walker, tables, policy, frames, bounds, by_lane, episodes, rows)
        total += offsets[used]
    return total


@kernel
def stopping_steps(survival: float, cut: int, key: uint64, first: int, count: int) -> Integers:
    """The step at which each episode stops by chance, or cut + 1 if it is cut first."""
    lengths = np.empty(count, np.int64)
    for index in range(count):
        lengths[index] = cut + 1
        if survival < 1:
            chance = 1.0 - uniform(draw(child_key(key, first + index), ZERO))
            survived = math.log(chance) / math.log(survival) if survival else 0.0
            lengths[index] = 1 + int(min(survived, cut))
    return lengths


@inner_kernel(allocates=True)
def _longest_first(lengths: Integers) -> Integers:
    """A counting sort. Lanes walk until their longest episode ends, so like should go with like."""
    longest = 0
    for length in lengths:
        longest = max(longest, length)
    places, order = np.zeros(longest + 2, np.int64), np.empty(len(lengths), np.int64)
    for length in lengths:
        places[longest - length + 1] += 1
    for rank in range(longest):
        places[rank + 1] += places[rank]
    for index in range(len(lengths)):
        order[places[longest - lengths[index]]] = index
        places[longest - lengths[index]] += 1
    return order


@inner_kernel(allocates=True)
def _end_to_end(
    forms: Floats, frames: Floats, width: int, offsets: Integers, by_lane: Floats, out: Floats
) -> Floats:
    """A form's value at every step, laid out as `weigh` takes it; or nothing, for no form."""
    if not len(forms):
        return out[:0]
    lanes = len(offsets) - 1
    for t in range(offsets[1]):
        evaluate(forms, t, frames, t * width, lanes, by_lane, t)
    for lane in range(lanes):
        begin = uint64(offsets[lane])
        for t in range(offsets[lane + 1] - offsets[lane]):
            out[begin + uint64(t)] = by_lane[t, lane]
    return out


@inner_kernel(allocates=True)
def _add_next_values(
    share: float, offsets: Integers, values: Floats, last_values: Floats, terms: Floats
) -> None:
    for lane in range(len(offsets) - 1):
        last = uint64(offsets[lane + 1] - 1)
        for step in range(uint64(offsets[lane]), last):
            terms[step] += share * values[step + uint64(1)]
        terms[last] += share * last_values[lane]


@inner_kernel(allocates=True)
def _side_by_side(weights: Floats, offsets: Integers, by_lane: Floats) -> None:
    for lane in range(len(offsets) - 1):
        begin = uint64(offsets[lane])
        for t in range(offsets[lane + 1] - offsets[lane]):
            by_lane[t, lane] = weights[begin + uint64(t)]


@inner_kernel(allocates=True, fastmath={"contract"})
def _project(
    walker: LinearWalker,
    tables: LinearTables,
    policy: Floats,
    frames: Floats,
    offsets: Integers,
    weights: Floats,
    episodes: Integers,
    rows: Floats,
) -> None:
    """Stage 3: sum each action's weighted score times (x, 1), and take that to the parameters."""
    (n, width), m, lanes = walker.dynamics.shape, walker.actions, len(episodes)
    sums = np.zeros((walker.time_steps * m, n + 1, lanes))
    spreads, scores, pushes = np.zeros((m, lanes)), new_rows(m, lanes), new_rows(m, lanes)
    live, discount = lanes, 1.0
    for t in range(offsets[1]):
        while offsets[live] - offsets[live - 1] <= t:
            live -= 1
        here = t * width
        if not walker.stds:
            combine(tables.noise_score, frames, here, live, scores, ZERO)
            combine(tables.reward_slope, frames, here, live, pushes, ZERO)
        for action in range(m):
            if walker.stds:
                for lane in range(live):
                    weight, explored = weights[t, lane], frames[here + n + 1 + m + action, lane]
                    pushes[action, lane] = weight * explored
                    spreads[action, lane] += weight * (explored * explored - 1.0)
            else:
                for lane in range(live):
                    push = weights[t, lane] * scores[action, lane]
                    pushes[action, lane] = push + discount * pushes[action, lane]
            own = min(t, walker.time_steps - 1) * m + action
            for column in range(n + 1):
                for lane in range(live):
                    sums[own, column, lane] += pushes[action, lane] * frames[here + column, lane]
        discount *= float(tables.weighing.discount)

    count = len(walker.features)
    gains = len(sums) * count
    for lane in range(lanes):
        episode = episodes[lane]
        for own in range(len(sums)):
            std = policy[own, n + 1] if walker.stds else 1.0
            for feature in range(count):
                total = 0.0
                for column in range(n + 1):
                    total -= walker.features[feature, column] * sums[own, column, lane]
                rows[episode, own * count + feature] = total / std
        for index in range(walker.stds):
            total = 0.0
            for action in range(index, m, walker.stds):
                total += spreads[action, lane]
            rows[episode, gains + index] = total / policy[index, n + 1]
