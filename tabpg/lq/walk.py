"""Stage 1 on a linear-quadratic model: walk episodes side by side, one in each lane.

A step's frame is a few rows of one array, with a column per lane so that every loop vectorises.
Its rows are x, the constant 1, u, the exploration ε, and the standard normals behind the noise.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, frozen
from tabpg.jit import ONE, ZERO, inner_kernel, kernel
from tabpg.linalg.products import multiply_transposed
from tabpg.lq.policies import BoundLinear
from tabpg.sampling.stages.normals import fill_normals

LANES = 128
# Lanes are given up where their frames or controls would hold more numbers than this.
MOST_ENTRIES = 4_000_000
# Of an episode key's draws, number 0 is kept for the episode's length.
_FIRST_DRAW = 1

Keys = NDArray[uint64]


class LinearWalker(NamedTuple):
    """A model and the form of a policy, without its theta. Matrices act on a frame's rows."""

    start: Floats  # (n, n): the first state, from standard normals.
    dynamics: Floats  # (n, width): the next state.
    reward: Floats  # (1, n + 1 + m, n + 1 + m): a `triangular` quadratic form.
    features: Floats  # (f, n + 1)
    actions: int
    time_steps: int
    stds: int
    gamma: float


def make_linear_walker(policy: BoundLinear) -> LinearWalker:
    lq = policy.mdp
    n, m = lq.B.shape
    noise = square_root(lq.noise)
    unused = np.zeros((n, m if policy.stds else 0))
    dynamics = np.hstack([lq.A, np.zeros((n, 1)), lq.B, unused, noise[:, noise.any(axis=0)]])
    reward = np.zeros((1, n + 1 + m, n + 1 + m))
    reward[0, :n, :n], reward[0, n + 1 :, n + 1 :] = -lq.Q, -lq.R
    return LinearWalker(
        start=frozen(square_root(lq.start)),
        dynamics=frozen(dynamics),
        reward=frozen(triangular(reward)),
        features=frozen(policy.features),
        actions=m,
        time_steps=policy.time_steps,
        stds=policy.stds,
        gamma=lq.gamma,
    )


def controls_of(walker: LinearWalker, thetas: Floats) -> Floats:
    """(k, time_steps · m, n + 2): each action's weights on (x, 1) and on its ε, for k thetas."""
    rows, (count, columns) = walker.time_steps * walker.actions, walker.features.shape
    gains, stds = np.split(thetas, [rows * count], axis=1)
    controls = np.zeros((len(thetas), rows, columns + 1))
    controls[..., :-1] = -multiply_transposed(walker.features, gains.reshape(-1, count)).reshape(
        len(thetas), rows, columns
    )
    if walker.stds:
        controls[..., -1] = stds[:, np.arange(rows) % walker.stds]
    return controls


def triangular(forms: Floats) -> Floats:
    """The same symmetric quadratic forms with half the terms, as `evaluate` takes them."""
    return np.tril(forms) + np.tril(forms, -1)


def square_root(covariance: Floats) -> Floats:
    """L with L Lᵀ = covariance, and a column of zeros for each dimension that it lacks."""
    spread = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 0))[:, None]
    unit = np.where(spread > 0, spread, 1)
    values, vectors = np.linalg.eigh(covariance / unit / unit.T)
    return spread * vectors * np.sqrt(np.where(values > 1e-14 * len(values), values, 0))


@kernel(fastmath={"contract"})
def walk_returns(
    walker: LinearWalker, policies: Floats, keys: Keys, steps: int, returns: Floats
) -> None:
    """Write the return of episode `keys[i]` under the controls `policies[i]` into `returns[i]`.

    Episodes with equal keys share all their random numbers.
    """
    lanes, width = lanes_for(walker, len(keys), ONE), walker.dynamics.shape[1]
    frames, controls = new_frames(walker, ONE, lanes), new_controls(walker, lanes)
    rewards = np.empty((1, lanes))
    for first in range(0, len(keys), lanes):
        own, totals = keys[first : first + lanes], returns[first : first + lanes]
        for lane in range(len(own)):
            set_controls(policies[first + lane], controls, lane)
            totals[lane] = 0.0
        begin(walker, own, frames)
        discount = 1.0
        for t in range(steps):
            here = (t & 1) * width
            advance(walker, controls, own, t, frames, here, width - here)
            evaluate(walker.reward, ZERO, frames, here, len(own), rewards, ZERO)
            for lane in range(len(own)):
                totals[lane] += discount * rewards[0, lane]
            discount *= walker.gamma


@kernel(_nrt=False)
def walk_frames(
    walker: LinearWalker, controls: Floats, keys: Keys, steps: int, frames: Floats
) -> None:
    """Fill the frames of steps 0 to `steps` − 1, and the state in the frame after them."""
    width = walker.dynamics.shape[1]
    begin(walker, keys, frames)
    for t in range(steps):
        advance(walker, controls, keys, t, frames, t * width, (t + 1) * width)


@inner_kernel(allocates=True)
def lanes_for(walker: LinearWalker, episodes: int, steps: int) -> int:
    n, width = walker.dynamics.shape
    entries = (steps + 1) * width + walker.time_steps * walker.actions * (n + 2)
    return max(min(LANES, episodes, MOST_ENTRIES // entries), 1)


@inner_kernel(allocates=True)
def new_rows(count: int, lanes: int) -> Floats:
    """Rows that begin on cache lines, and an odd number apart so as to share no cache set."""
    stride = ((lanes + 7) // 8 | 1) * 8
    memory = np.empty(count * stride + 8)
    skip = -np.int64(memory.ctypes.data) // 8 % 8
    return memory[skip : skip + count * stride].reshape((count, stride))


@kernel
def new_frames(walker: LinearWalker, steps: int, lanes: int) -> Floats:
    n, width = walker.dynamics.shape
    frames = new_rows((steps + 1) * width, lanes)
    for t in range(steps + 1):
        for lane in range(lanes):
            frames[t * width + n, lane] = 1.0
    return frames


@kernel
def new_controls(walker: LinearWalker, lanes: int) -> Floats:
    """Room for each lane's policy, as `controls_of` gives it."""
    return np.empty((walker.time_steps * walker.actions, len(walker.start) + 2, lanes))


@kernel(_nrt=False)
def set_controls(policy: Floats, controls: Floats, lane: int) -> None:
    for row in range(len(policy)):
        for column in range(policy.shape[1]):
            controls[row, column, lane] = policy[row, column]


@kernel(_nrt=False)
def begin(walker: LinearWalker, keys: Keys, frames: Floats) -> None:
    """Draw the first state. The second frame is free, so the normals are kept there meanwhile."""
    n, width = walker.dynamics.shape
    for row in range(0, n, 2):
        # With n odd, the pair's spare number goes where the first action is about to be written.
        spare = width + row + 1 if row + 1 < n else n + 1
        fill_normals(keys, _FIRST_DRAW + row, frames, width + row, spare)
    combine(walker.start, frames, width, len(keys), frames, ZERO)


@kernel(fastmath={"contract"}, _nrt=False)
def advance(
    walker: LinearWalker, controls: Floats, keys: Keys, t: int, frames: Floats, here: int, to: int
) -> None:
    """Complete step t's frame, which begins at row `here`, and put the next state at row `to`."""
    (n, width), m, lanes = walker.dynamics.shape, walker.actions, len(keys)
    drawn = n + 1 + m
    if t % 2 == 0:  # Normals come in pairs, so two steps draw theirs at once.
        for row in range(drawn, width):
            position = _FIRST_DRAW + n + 1 + t * (width - drawn) + 2 * (row - drawn)
            fill_normals(keys, position, frames, here + row, to + row)
    for action in range(m):
        own, u = min(t, walker.time_steps - 1) * m + action, here + n + 1 + action
        explored = u + m if walker.stds else here + n
        for lane in range(lanes):
            offset = controls[own, n, lane] + controls[own, n + 1, lane] * frames[explored, lane]
            frames[u, lane] = offset + controls[own, 0, lane] * frames[here, lane]
        for column in range(1, n):
            for lane in range(lanes):
                frames[u, lane] += controls[own, column, lane] * frames[here + column, lane]
    combine(walker.dynamics, frames, here, lanes, frames, to)


@inner_kernel(fastmath={"contract"})
def combine(matrix: Floats, frames: Floats, here: int, lanes: int, out: Floats, to: int) -> None:
    """matrix @ the rows from `here` on, into the rows of `out` from `to` on."""
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], 4):
            a, b, c, d = factors = _four(matrix[i], j, matrix.shape[1])
            if j and not (a or b or c or d):
                continue
            for lane in range(lanes):
                term = _dot(factors, frames, here + j, here + matrix.shape[1] - 1, lane)
                out[to + i, lane] = term + out[to + i, lane] if j else term


@kernel(fastmath={"contract"}, _nrt=False)
def evaluate(
    forms: Floats, t: int, frames: Floats, here: int, lanes: int, out: Floats, to: int
) -> None:
    """Step t's lower-triangular form of the rows from `here` on, into row `to` of `out`."""
    form = forms[min(t, len(forms) - 1)]
    for i in range(len(form)):
        for j in range(0, i + 1, 4):
            a, b, c, d = factors = _four(form[i], j, i + 1)
            if i and not (a or b or c or d):
                continue
            for lane in range(lanes):
                term = frames[here + i, lane] * _dot(factors, frames, here + j, here + i, lane)
                out[to, lane] = term + out[to, lane] if i else term


@kernel(inline="always")
def _four(row: Floats, j: int, end: int) -> tuple[float, float, float, float]:
    """Entries j to j + 3, or 0 from `end` on. Four terms a pass pay for setting the loop up."""
    return (
        row[j],
        row[j + 1] if j + 1 < end else 0.0,
        row[j + 2] if j + 2 < end else 0.0,
        row[j + 3] if j + 3 < end else 0.0,
    )


@kernel(inline="always")
def _dot(factors: tuple[float, ...], frames: Floats, row: int, last: int, lane: int) -> float:
    return (
        factors[0] * frames[row, lane]
        + factors[1] * frames[min(row + 1, last), lane]
        + factors[2] * frames[min(row + 2, last), lane]
        + factors[3] * frames[min(row + 3, last), lane]
    )
