"""Passes over the steps of many runs, each of which reads or fills one table for each run.

A table is (runs, time_steps, width), and may have one run or one time step that serves for all.
`columns` gives each outcome's place in the width.
"""

from typing import NamedTuple

import numpy as np
from numpy import int64, uint64

from tabpg.arrays import Flags, Floats, Integers
from tabpg.exact.one_step import Tables
from tabpg.jit import inner_kernel, kernel
from tabpg.linalg.csr import row_product
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.weigh import powers_for
from tabpg.training.iterates import Request
from tabpg.training.tabular.walk import AliasModel, Bounds, Indices, Walked, reward_noise, walk


class Paths(NamedTuple):
    """Episodes end to end, one run after another."""

    offsets: Integers
    outcomes: Indices
    per_run: int


class Moves(NamedTuple):
    """A model's outcomes. A choice is a column in a table by observation and action."""

    rewards: Floats
    states: Indices
    choices: Indices
    next_states: Indices
    stops: Flags
    gamma: float
    horizon: int  # More than any episode's steps, if there is none.


class PlainRecursion(NamedTuple):
    """A recursion whose term is the reward or the TD error, and whose factors are numbers."""

    has_critic: bool
    decay: float
    discount: float
    scale: float


@inner_kernel(forceinline=True)
def _steps(paths: Paths, episode: int) -> tuple[uint64, uint64]:
    """Where an episode begins, and its length."""
    begin = uint64(paths.offsets[episode])
    return begin, uint64(paths.offsets[episode + 1]) - begin


@inner_kernel(forceinline=True)
def _own(table: Floats, run: int) -> tuple[Floats, uint64]:
    """A run's table, flat, and how far apart its time steps lie."""
    own = table[min(run, len(table) - 1)]
    return own.reshape(own.size), uint64(own.shape[1] if len(own) > 1 else 0)


@kernel(_nrt=False)
def look_up(paths: Paths, columns: Indices, table: Floats, out: Floats) -> None:
    for episode in range(len(paths.offsets) - 1):
        own, stride = _own(table, episode // paths.per_run)
        begin, length = _steps(paths, episode)
        for t in range(length):
            out[begin + t] = own[t * stride + columns[paths.outcomes[begin + t]]]


@kernel(_nrt=False)
def add_up(paths: Paths, columns: Indices, weights: Floats, table: Floats, by_sign: bool) -> None:
    """With `by_sign`, negative weights go to the second half of the width."""
    half = uint64(table.shape[2] // 2 if by_sign else 0)
    for episode in range(len(paths.offsets) - 1):
        own, stride = _own(table, episode // paths.per_run)
        begin, length = _steps(paths, episode)
        for t in range(length):
            weight, column = weights[begin + t], columns[paths.outcomes[begin + t]]
            own[t * stride + column + half * uint64(weight < 0)] += weight


@kernel(_nrt=False)
def add_episodes(paths: Paths, columns: Indices, weights: Floats, table: Floats) -> None:
    """`add_up`, with a weight for each episode."""
    for episode, weight in enumerate(weights):
        own, stride = _own(table, episode // paths.per_run)
        begin, length = _steps(paths, episode)
        for t in range(length):
            own[t * stride + columns[paths.outcomes[begin + t]]] += weight


@kernel(_nrt=False, fastmath={"contract"})
def lambda_returns(
    paths: Paths,
    moves: Moves,
    decay: float,
    critic: Floats | None,
    baselines: Floats | None,
    noise: Floats,
    out: Floats | None,
    powers: Floats,
    table: Floats | None,
) -> None:
    """Y = term + decay Y′ in one pass, where the term is the TD error, or the reward if no critic.

    Each step's Y less its baseline goes into `out`, and is added to `table` times powers[t]. The
    kernel is compiled without whatever is None. `noise` is by step, or empty.
    """
    rewards, states, choices, gamma = moves.rewards, moves.states, moves.choices, moves.gamma
    for episode in range(len(paths.offsets) - 1):
        run, total, later = episode // paths.per_run, 0.0, 0.0
        begin, length = _steps(paths, episode)
        if baselines is not None:
            own_baselines, baseline_stride = _own(baselines, run)
        if table is not None:
            sums, sum_stride = _own(table, run)
        if critic is not None:
            values, stride = _own(critic, run)
            if length and length < uint64(moves.horizon):
                last = paths.outcomes[begin + length - uint64(1)]
                if not moves.stops[last]:
                    later = values[length * stride + moves.next_states[last]]
        for back in range(length):
            t = length - uint64(1) - back
            outcome = paths.outcomes[begin + t]
            term = rewards[outcome]
            if len(noise):
                term += noise[begin + t]
            if critic is not None:
                value = values[t * stride + states[outcome]]
                term, later = term + (gamma * later - value), value
            weight = total = term + decay * total
            if baselines is not None:
                weight -= own_baselines[t * baseline_stride + states[outcome]]
            if out is not None:
                out[begin + t] = weight
            if table is not None:
                sums[t * sum_stride + choices[outcome]] += powers[t] * weight


@kernel
def walk_and_pool(
    model: AliasModel,
    pi: Floats,
    starts: Words,
    request: Request,
    bounds: Bounds,
    moves: Moves,
    plain: PlainRecursion,
    spreads: Floats | None,
    critic: Floats | None,
    baselines: Floats | None,
    table: Floats,
) -> Walked:
    """`walk`, and `lambda_returns` into `table`. Between two calls, threads queue for the GIL."""
    walked = walk(model, pi, starts, request, bounds)
    offsets, outcomes, _ = walked
    noise = np.empty(0) if spreads is None else reward_noise(spreads, request, offsets, outcomes)
    powers = powers_for(plain.scale, plain.discount, offsets[:-1], offsets[1:])
    paths = Paths(offsets, outcomes, request.episodes)
    lambda_returns(paths, moves, plain.decay, critic, baselines, noise, None, powers, table)
    return walked


@kernel(_nrt=False)
def action_values(
    paths: Paths, model: Tables, pairs: Integers, values: Floats, out: Floats
) -> None:
    """R + γ P V at each step's action alone."""
    rewards = model.reward.reshape(model.reward.size)
    for episode in range(len(paths.offsets) - 1):
        own = values[min(episode // paths.per_run, len(values) - 1)]
        begin, length = _steps(paths, episode)
        for t in range(int64(length)):
            at = begin + uint64(t)
            pair, later = pairs[paths.outcomes[at]], 0.0
            if t + 1 != model.horizon:
                later = row_product(model.transitions, pair, own[min(t + 1, len(own) - 1)])
            out[at] = rewards[pair] + model.gamma * later
