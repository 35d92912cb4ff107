"""A walker that couples episodes: it draws by inversion, from uniforms keyed by the step.

Two episodes with one key see the same uniform for each step's action, and another for its
outcome. Nearby policies then stay on one path, and paths that have parted can meet again. An alias
table gives neither, as a small change to it can send a draw anywhere.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64

from tabpg.arrays import Floats, Integers
from tabpg.errors import TooLargeError
from tabpg.jit import inner_kernel, kernel
from tabpg.linalg.csr import long_row_product
from tabpg.sampling.stages.alias import Words
from tabpg.sampling.stages.coupled_tables import (
    FEW,
    CoupledModel,
    CoupledRuns,
    Indices,
    PerturbedPolicy,
)
from tabpg.sampling.stages.normals import normal
from tabpg.sampling.stages.random import child_key, draw, uniform

LANES = 256
# About how long a step takes here, with one of `reinforce` as 1.
STEP_COST = 1.5
# An action this far below the best logit is rarer than the smallest uniform.
_NEGLIGIBLE_LOGIT = -64.0
_NOISE_STREAM = 2**63 - 1
# Draw 0 of a key is the start's. Step t takes 2t plus each of these.
_ACTION_DRAW, _OUTCOME_DRAW = uint64(1), uint64(2)


class _Lanes(NamedTuple):
    """The episodes under way, with an entry of each array for each."""

    run: Words  # The number of runs, if the lane is idle.
    key: Words
    offset: Words
    t: Words
    state: Words
    forced: Words  # One more than the action that must come next, or 0.
    choice: Words  # In turn the step's row, its action and its outcome.
    span: Words
    amount: Floats
    discount: Floats
    total: Floats
    chance: Floats


@kernel
def run_episodes(
    model: CoupledModel, perturbed: PerturbedPolicy, runs: CoupledRuns, returns: Floats
) -> int:
    """Write each run's return, discounted from its own first step. Gives the steps taken.

    Episodes go side by side, and each stage passes over all of them without a branch.
    """
    count, branching = len(runs.keys), len(runs.actions) > 0
    width = min(LANES, count)
    words, numbers = np.zeros((8, width), uint64), np.zeros((4, width))
    lanes = _Lanes(
        run=words[0],
        key=words[1],
        offset=words[2],
        t=words[3],
        state=words[4],
        forced=words[5],
        choice=words[6],
        span=words[7],
        amount=numbers[0],
        discount=numbers[1],
        total=numbers[2],
        chance=numbers[3],
    )
    weights, peak, ended = np.empty((model.n_actions, width)), np.empty(width), np.arange(width)
    n_ended, waiting, busy, steps, tick = width, np.int64(0), width, 0, 0
    while True:
        if n_ended:
            taken = _refill(model, runs, lanes, ended[:n_ended], waiting, returns, tick > 0)
            waiting, busy = waiting + taken, busy + taken - n_ended
        if not busy:
            return steps
        tick += 1
        if tick % 2**12 == 0 and lanes.t.max() > model.patience:
            raise TooLargeError(
                "Some perturbed episodes last far longer than the policy's own. Set a horizon or "
                "max_steps, or use a smaller step."
            )
        _draw(lanes.key, lanes.t, _ACTION_DRAW, lanes.chance)
        steps += _count_live(lanes.state, uint64(len(model.observation) - 1))
        if len(perturbed.cdf):
            _look_up_actions(model, perturbed, runs.patterns, lanes)
        else:
            _weigh_actions(model.observation, perturbed, runs.pool, lanes, weights)
            if perturbed.logits:
                _exponentiate(weights, peak)
            _choose(weights, lanes.chance, lanes.forced, lanes.choice)
        _draw(lanes.key, lanes.t, _OUTCOME_DRAW, lanes.chance)
        _move(model, lanes)
        n_ended = _close_step(model, lanes, uint64(count), branching, ended)


@inner_kernel()
def _refill(
    model: CoupledModel,
    runs: CoupledRuns,
    lanes: _Lanes,
    ended: Integers,
    waiting: int | np.int64,
    returns: Floats,
    started: bool,
) -> int:
    """Record the lanes that have ended, and give them the next runs. Returns how many it took."""
    taken = min(len(ended), len(runs.keys) - int(waiting))
    for index in range(len(ended)):
        lane, run = uint64(ended[index]), uint64(waiting + index)
        if started:
            returns[lanes.run[lane]] = lanes.total[lane]
        lanes.t[lane], lanes.discount[lane], lanes.total[lane] = 0, 1.0, 0.0
        if index >= taken:
            lanes.run[lane], lanes.state[lane] = len(runs.keys), len(model.observation) - 1
            continue
        lanes.run[lane], lanes.key[lane] = run, runs.keys[run]
        lanes.offset[lane], lanes.amount[lane] = runs.offsets[run], runs.amounts[run]
        if len(runs.actions):
            lanes.state[lane], lanes.t[lane] = runs.states[run], runs.times[run]
            lanes.forced[lane] = runs.actions[run] + 1
        else:
            chosen = _invert(model.start_below, uniform(draw(runs.keys[run], uint64(0))))
            lanes.state[lane] = model.start_states[chosen]
    return taken


@inner_kernel()
def _draw(key: Words, t: Words, use: uint64, chance: Floats) -> None:
    for lane in range(len(key)):
        chance[lane] = uniform(draw(key[lane], t[lane] + t[lane] + use))


@inner_kernel()
def _count_live(state: Words, over: uint64) -> int:
    live = 0
    for lane in range(len(state)):
        live += state[lane] != over
    return live


@inner_kernel()
def _passed(cdf: Words, row: uint64, chance: uint64) -> uint64:
    """Floats from 0 up are ordered as their bits are, and integers are quicker to count by."""
    at, count = row * uint64(FEW - 1), uint64(0)
    for threshold in range(FEW - 1):
        count += uint64(cdf[at + uint64(threshold)] <= chance)
    return count


@inner_kernel()
def _look_up_actions(
    model: CoupledModel, perturbed: PerturbedPolicy, patterns: Integers, lanes: _Lanes
) -> None:
    observation, cdf, bits = model.observation, perturbed.cdf, uint64(model.n_actions)
    chance = lanes.chance.view(uint64)
    for i in range(len(lanes.state)):
        row = lanes.t[i] * uint64(perturbed.time_stride) + observation[lanes.state[i]]
        pattern = uint64(patterns[lanes.offset[i] + row])
        lanes.choice[i] = _passed(cdf, (row << bits) + pattern, chance[i])


@inner_kernel(fastmath={"contract"})
def _weigh_actions(
    observation: Indices, perturbed: PerturbedPolicy, pool: Floats, lanes: _Lanes, weights: Floats
) -> None:
    """Each lane's logits or probabilities."""
    base, features = perturbed.base, perturbed.features
    state, entry, offset, amount = lanes.state, lanes.choice, lanes.offset, lanes.amount
    n_actions = uint64(len(weights))
    for i in range(len(state)):
        entry[i] = (lanes.t[i] * uint64(perturbed.time_stride) + observation[state[i]]) * n_actions
    if len(features.indptr):
        for j in range(len(state)):
            for a in range(n_actions):
                shift = long_row_product(features, entry[j] + a, pool, offset[j])
                weights[a, j] = base[entry[j] + a] + amount[j] * shift
    else:
        for pair in range(uint64((len(weights) + 1) // 2)):  # Two a pass halve the index traffic.
            b, c = pair + pair, min(pair + pair + uint64(1), n_actions - uint64(1))
            for k in range(len(state)):
                at, moved, scale = entry[k], offset[k] + entry[k], amount[k]
                weights[b, k] = base[at + b] + scale * pool[moved + b]
                weights[c, k] = base[at + c] + scale * pool[moved + c]


@inner_kernel(fastmath={"contract"})
def _exponentiate(weights: Floats, peak: Floats) -> None:
    """exp(logit − the lane's largest), to 13 digits. The library's exp would not vectorise."""
    n_actions, width = weights.shape
    for i in range(width):
        peak[i] = weights[0, i]
    for a in range(n_actions):
        for j in range(width):
            peak[j] = max(peak[j], weights[a, j])
    for b in range(n_actions):
        for k in range(width):
            weights[b, k] = _exp(weights[b, k] - peak[k])


@kernel(fastmath={"contract"})
def _exp(gap: float) -> float:
    x = max(gap, _NEGLIGIBLE_LOGIT) * (1 / 256)
    y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    for _ in range(8):
        y *= y
    return y if gap > _NEGLIGIBLE_LOGIT else 0.0


@inner_kernel()
def _choose(weights: Floats, chance: Floats, forced: Words, action: Words) -> None:
    """Invert each lane's distribution. An action of weight 0 cannot be drawn."""
    n_actions, width = weights.shape
    for a in range(n_actions - 1):
        for i in range(width):
            weights[a + 1, i] += weights[a, i]
    for j in range(width):
        chance[j], action[j] = chance[j] * weights[uint64(n_actions - 1), j], 0
    for b in range(n_actions - 1):
        for k in range(width):
            action[k] += uint64(weights[b, k] <= chance[k])
    for m in range(width):
        action[m], forced[m] = forced[m] - uint64(1) if forced[m] else action[m], 0


@inner_kernel(fastmath={"contract"})
def _move(model: CoupledModel, lanes: _Lanes) -> None:
    """Draw each lane's outcome, and take it."""
    first, below, noise = model.first, model.below, model.noise
    state, outcome, span, chance = lanes.state, lanes.choice, lanes.span, lanes.chance
    one = widest = uint64(1)
    if len(model.cdf):
        bits_of_chance = chance.view(uint64)
        for m in range(len(state)):
            own = state[m] * uint64(model.n_actions) + outcome[m]
            outcome[m] = first[own] + _passed(model.cdf, own, bits_of_chance[m])
    else:
        for i in range(len(state)):
            pair = state[i] * uint64(model.n_actions) + outcome[i]
            outcome[i], span[i] = first[pair], first[pair + one] - first[pair]
            widest = max(widest, span[i])
    while widest > one:
        widest -= widest >> one
        _bisect(below, chance, outcome, span)
    if len(noise):
        for j in range(len(state)):
            if noise[outcome[j]]:
                bits = draw(child_key(lanes.key[j], _NOISE_STREAM), lanes.t[j])
                lanes.total[j] += lanes.discount[j] * noise[outcome[j]] * normal(bits)
    for k in range(len(state)):
        at = outcome[k]
        lanes.total[k] += lanes.discount[k] * model.reward[at]
        state[k] = model.next_state[at]


@inner_kernel()
def _bisect(below: Floats, chance: Floats, outcome: Words, span: Words) -> None:
    for lane in range(len(span)):
        at, half = outcome[lane], span[lane] >> uint64(1)
        span[lane] -= half
        outcome[lane] = at + (half & -uint64(below[at + half] <= chance[lane]))


@inner_kernel()
def _close_step(
    model: CoupledModel, lanes: _Lanes, idle: uint64, paired: bool, ended: Integers
) -> int:
    """Move the clocks on, and list the lanes whose episodes have ended."""
    run, t, state, done = lanes.run, lanes.t, lanes.state, lanes.span
    over, truncation, count = (
        uint64(len(model.observation) - 1),
        uint64(model.truncation),
        uint64(0),
    )
    for i in range(len(state)):
        lanes.discount[i] *= model.gamma
        t[i] += uint64(run[i] < idle)
    if paired:
        for j in range(len(state)):
            done[j] = (run[j] < idle) & ((state[j] == state[uint64(j ^ 1)]) | (t[j] == truncation))
            count += done[j]
    else:
        for k in range(len(state)):
            done[k] = (run[k] < idle) & ((state[k] == over) | (t[k] == truncation))
            count += done[k]
    if not count:
        return 0
    listed = uint64(0)
    for lane in range(len(state)):
        ended[listed] = lane
        listed += done[lane]
    return int(np.int64(count))


@inner_kernel()
def _invert(below: Floats, chance: float) -> uint64:
    chosen, span = uint64(0), uint64(len(below))
    while span > 1:
        half = span >> uint64(1)
        chosen += half * uint64(below[chosen + half] <= chance)
        span -= half
    return chosen
