"""A walker that couples episodes: it draws by inversion, from uniforms keyed by the step.

Two episodes with one key see the same uniform for each step's action, and another for its
outcome. Nearby policies then stay on one path, and paths that have parted can meet again. An alias
table gives neither, as a small change to it can send a draw anywhere.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, Integers, frozen
from tabpg.errors import TooLargeError
from tabpg.jit import kernel
from tabpg.models.mdp import MDP
from tabpg.models.settings import Features
from tabpg.sampling.alias import Words
from tabpg.sampling.streams import child_key, draw, normal, uniform
from tabpg.sampling.walk import NO_CUT

LANES = 32
MAX_LENGTH = 2**29
# About how long a step takes here, with one of `reinforce` as 1.
STEP_COST = 1.5
# An action this far below the best logit is rarer than the smallest uniform.
_NEGLIGIBLE_LOGIT = -64.0
_NOISE_STREAM = 2**63 - 1
_NO_INDICES = frozen(np.empty(0), np.int64)
Indices = NDArray[np.uint32]


class Course(NamedTuple):
    """A model with one more state, last of all, in which episodes that are over stay unpaid."""

    first: Indices
    below: Floats  # The probability of the earlier outcomes of the same pair.
    next_state: Indices
    reward: Floats
    noise: Floats
    observation: Indices
    start_below: Floats
    start_states: Indices
    n_actions: int
    gamma: float
    cut: int


class Matrix(NamedTuple):
    """Compressed sparse rows. One with no `starts` stands for the identity."""

    starts: Integers = _NO_INDICES
    columns: Integers = _NO_INDICES
    values: Floats = frozen(np.empty(0))
    width: int = 0


class Tilt(NamedTuple):
    """A family of policies: each (layer, observation, action) has `base + features @ shift`."""

    base: Floats
    logits: bool  # Otherwise they are probabilities.
    layer_size: int  # The observations in a layer, and 0 for a stationary policy.
    features: Matrix = Matrix()


class Runs(NamedTuple):
    """Episode i draws from `keys[i]`. Its shift is `amounts[i]` times `pool` from `offsets[i]` on.

    With `actions`, the episodes are branches, two by two. Branch i begins at step `times[i]` in
    `states[i]` with `actions[i]`, and a pair stops as soon as it is in one state again.
    """

    keys: Words
    pool: Floats
    offsets: Integers
    amounts: Floats
    states: Integers = _NO_INDICES
    times: Integers = _NO_INDICES
    actions: Integers = _NO_INDICES


def make_course(mdp: MDP, cut: int | None) -> Course:
    first, probability, next_state, reward, _, noise = mdp.outcomes
    over, extra = mdp.n_states, np.zeros(mdp.n_actions)
    first = np.append(first, first[-1] + 1 + np.arange(mdp.n_actions))
    starts = np.flatnonzero(mdp.start)
    return Course(
        first=frozen(first, uint32),
        below=frozen(_mass_below(np.append(probability, extra), first)),
        next_state=frozen(np.append(np.where(mdp.stops, over, next_state), extra + over), uint32),
        reward=frozen(np.append(reward, extra)),
        noise=frozen(np.append(noise, extra) if len(noise) else noise),
        observation=frozen(np.append(mdp.observation, 0), uint32),
        start_below=frozen(_mass_below(mdp.start[starts], np.array([0, len(starts)]))),
        start_states=frozen(np.where(mdp.ends[starts], over, starts), uint32),
        n_actions=mdp.n_actions,
        gamma=float(mdp.gamma),
        cut=min(cut or NO_CUT, NO_CUT),
    )


def as_matrix(features: Features | None) -> Matrix:
    if features is None:
        return Matrix()
    rows = sp.csr_array(features, copy=True)
    rows.sum_duplicates()
    indices = frozen(rows.indptr, np.int64), frozen(rows.indices, np.int64)
    return Matrix(*indices, frozen(rows.data), int(rows.shape[1]))


@kernel
def apply_to_rows(matrix: Matrix, rows: Floats) -> Floats:
    """rows @ matrixᵀ, without BLAS, whose own threads would slow a worker down."""
    result, pool = np.empty((len(rows), len(matrix.starts) - 1)), rows.ravel()
    starts, columns, values, width = matrix
    for i in range(len(rows)):
        for row in range(len(starts) - 1):
            offset = uint64(i * width)
            result[i, row] = _dot(starts, columns, values, width, uint64(row), pool, offset)
    return result


@kernel(fastmath={"contract"})
def run_episodes(course: Course, tilt: Tilt, runs: Runs, returns: Floats) -> int:
    """Write each run's return, discounted from its own first step. Gives the steps taken.

    Episodes go side by side, and each stage passes over all of them without a branch.
    """
    first, below, next_state, reward, noise, observation = course[:6]
    base, pool, (starts, columns, values, width) = tilt.base, runs.pool, tilt.features
    count, branching = len(runs.keys), len(runs.actions) > 0
    lanes, n_actions = min(LANES, count), uint64(course.n_actions)
    over, cut, one = uint64(len(observation) - 1), uint64(course.cut), uint64(1)
    words, numbers = np.zeros((10, lanes), uint64), np.zeros((6, lanes))
    key, t, state, offset, run = words[0], words[1], words[2], words[3], words[4]
    forced, action, entry, outcome, span = words[5], words[6], words[7], words[8], words[9]
    amount, discount, total = numbers[0], numbers[1], numbers[2]
    for_action, for_outcome, peak = numbers[3], numbers[4], numbers[5]
    weights, ended = np.empty((course.n_actions, lanes)), np.arange(lanes)
    n_ended, waiting, busy, steps, tick = lanes, 0, 0, 0, 0
    while True:
        for index in range(n_ended):
            lane = ended[index]
            if tick:
                returns[run[lane]] = total[lane]
                busy -= 1
            state[lane], t[lane], run[lane] = over, uint64(0), uint64(count)
            if waiting < count:
                key[lane], run[lane] = runs.keys[waiting], waiting
                offset[lane], amount[lane] = runs.offsets[waiting], runs.amounts[waiting]
                discount[lane], total[lane] = 1.0, 0.0
                if branching:
                    state[lane], t[lane] = runs.states[waiting], runs.times[waiting]
                    forced[lane] = runs.actions[waiting] + 1
                else:
                    chosen = _invert(course.start_below, uniform(draw(key[lane], uint64(0))))
                    state[lane] = course.start_states[chosen]
                waiting, busy = waiting + 1, busy + 1
        if not busy:
            return steps
        tick += 1
        if tick % 2**20 == 0 and course.cut == NO_CUT and t.max() > MAX_LENGTH // LANES:
            raise TooLargeError("Some episodes do not end. Set a horizon or max_steps.")

        for lane in range(lanes):
            for_action[lane] = uniform(draw(key[lane], t[lane] + t[lane] + one))
            for_outcome[lane] = uniform(draw(key[lane], t[lane] + t[lane] + one + one))
        for lane in range(lanes):
            row = t[lane] * uint64(tilt.layer_size) + observation[state[lane]]
            entry[lane] = row * n_actions
            steps += state[lane] != over
        for a in range(n_actions):
            if len(starts):
                for lane in range(lanes):
                    at = entry[lane] + a
                    shift = _dot(starts, columns, values, width, at, pool, offset[lane])
                    weights[a, lane] = base[at] + amount[lane] * shift
            else:
                for lane in range(lanes):
                    at = entry[lane] + a
                    weights[a, lane] = base[at] + amount[lane] * pool[offset[lane] + at]
        if tilt.logits:
            _exponentiate(weights, peak)
        _choose(weights, for_action, action)
        if branching:
            for lane in range(lanes):
                action[lane] = forced[lane] - one if forced[lane] else action[lane]
                forced[lane] = 0

        widest = one
        for lane in range(lanes):
            pair = state[lane] * n_actions + action[lane]
            outcome[lane], span[lane] = first[pair], first[pair + one] - first[pair]
            widest = max(widest, span[lane])
        while widest > one:
            widest -= widest >> one
            for lane in range(lanes):
                half = span[lane] >> one
                passed = uint64(below[outcome[lane] + half] <= for_outcome[lane])
                outcome[lane] += half * passed
                span[lane] -= half
        for lane in range(lanes if len(noise) else 0):
            if noise[outcome[lane]]:
                bits = draw(child_key(key[lane], _NOISE_STREAM), t[lane])
                total[lane] += discount[lane] * noise[outcome[lane]] * normal(bits)
        for lane in range(lanes):
            total[lane] += discount[lane] * reward[outcome[lane]]
            state[lane] = next_state[outcome[lane]]
        for lane in range(lanes):
            discount[lane] *= course.gamma
            t[lane] += uint64(run[lane] < uint64(count))

        n_ended = 0
        for lane in range(lanes):
            goal = state[uint64(lane ^ 1)] if branching else over
            ended[uint64(n_ended)] = lane
            n_ended += ((state[lane] == goal) | (t[lane] == cut)) & (run[lane] < uint64(count))


@kernel(inline="always")
def _exponentiate(weights: Floats, peak: Floats) -> None:
    """exp(logit − the lane's largest), to 13 digits. The library's exp would not vectorise."""
    n_actions, lanes = weights.shape
    for lane in range(lanes):
        peak[lane] = weights[0, lane]
    for a in range(1, n_actions):
        for lane in range(lanes):
            peak[lane] = max(peak[lane], weights[uint64(a), lane])
    for a in range(n_actions):
        for lane in range(lanes):
            gap = weights[a, lane] - peak[lane]
            x = max(gap, _NEGLIGIBLE_LOGIT) * (1 / 256)
            y = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))
            y = 1 + x * (1 + x * y)
            for _ in range(8):
                y *= y
            weights[a, lane] = y if gap > _NEGLIGIBLE_LOGIT else 0.0


@kernel(inline="always")
def _choose(weights: Floats, uniforms: Floats, action: Words) -> None:
    """Invert each lane's distribution. An action of weight 0 cannot be chosen."""
    n_actions, lanes = weights.shape
    for a in range(n_actions - 1):
        for lane in range(lanes):
            weights[a + 1, lane] += weights[a, lane]
    for lane in range(lanes):
        uniforms[lane] *= weights[uint64(n_actions - 1), lane]
        action[lane] = 0
    for a in range(n_actions - 1):
        for lane in range(lanes):
            action[lane] += uint64(weights[a, lane] <= uniforms[lane])


@kernel(_nrt=False)
def _invert(below: Floats, chance: float) -> uint64:
    chosen, span = uint64(0), uint64(len(below))
    while span > 1:
        half = span >> uint64(1)
        chosen += half * uint64(below[chosen + half] <= chance)
        span -= half
    return chosen


@kernel(_nrt=False, fastmath={"reassoc", "contract"})
def _dot(
    starts: Integers,
    columns: Integers,
    values: Floats,
    width: int,
    row: uint64,
    pool: Floats,
    offset: uint64,
) -> float:
    begin, end, total = uint64(starts[row]), uint64(starts[row + uint64(1)]), 0.0
    if end - begin == uint64(width):
        for column in range(uint64(width)):
            total += values[begin + column] * pool[offset + column]
    else:
        for at in range(begin, end):
            total += values[at] * pool[offset + uint64(columns[at])]
    return total


@kernel
def _mass_below(probability: Floats, bounds: Integers) -> Floats:
    below = np.empty(len(probability))
    for row in range(len(bounds) - 1):
        total = 0.0
        for at in range(bounds[row], bounds[row + 1]):
            below[at] = total
            total += probability[at]
    return below
