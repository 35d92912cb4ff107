"""Stage 1 on a linear-quadratic model: walk episodes side by side, one in each lane.

A step's frame is a few rows of one array, with a column per lane so that every loop vectorises.
Its rows are x, the constant 1, u, the exploration ε, and the standard normals behind the noise.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, frozen
from tabpg.jit import kernel
from tabpg.policies.linear import BoundLinear
from tabpg.sampling.normals import fill_normals

LANES = 64
# Lanes are given up where their frames or controls would hold more numbers than this.
MOST_ENTRIES = 4_000_000
# Of an episode key's draws, number 0 is kept for the episode's length.
_FIRST_DRAW = 1

Keys = NDArray[uint64]


class LinearWalker(NamedTuple):
    """A model and the form of a policy, without its theta. Matrices act on a frame's rows."""

    start: Floats  # (n, n): the first state, from standard normals.
    dynamics: Floats  # (n, width): the next state.
    reward: Floats  # (1, n + 1 + m, n + 1 + m): a quadratic form.
    features: Floats  # (f, n + 1)
    actions: int
    layers: int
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
    tables = map(frozen, (square_root(lq.start), dynamics, reward, policy.features))
    start, dynamics, reward, features = tables
    return LinearWalker(start, dynamics, reward, features, m, policy.layers, policy.stds, lq.gamma)


def square_root(covariance: Floats) -> Floats:
    """L with L Lᵀ = covariance, and a column of zeros for each dimension that it lacks."""
    spread = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 0))[:, None]
    unit = np.where(spread > 0, spread, 1)
    values, vectors = np.linalg.eigh(covariance / unit / unit.T)
    return spread * vectors * np.sqrt(np.where(values > 1e-14 * len(values), values, 0))


def lq_returns(policy: BoundLinear, thetas: Floats, keys: Keys, steps: int) -> Floats:
    """One episode's discounted return under each row of `thetas`, cut after `steps`.

    Rows with equal `keys` share all their random numbers. `safe_steps` gives a cut. To call this
    often, or from a kernel, make the walker once and use `walk_returns`.
    """
    thetas, keys = np.array(thetas, float, order="C"), np.array(keys, uint64)
    returns = np.empty(len(keys))
    walk_returns(
        make_linear_walker(policy), thetas.reshape(len(keys), policy.size), keys, steps, returns
    )
    return returns


@kernel(fastmath={"contract"})
def walk_returns(
    walker: LinearWalker, thetas: Floats, keys: Keys, steps: int, returns: Floats
) -> None:
    """Write the return of episode `keys[i]` under `thetas[i]` into `returns[i]`."""
    lanes, width = lanes_for(walker, len(keys), np.int64(1)), walker.dynamics.shape[1]
    frames, controls = new_frames(walker, np.int64(1), lanes), new_controls(walker, lanes)
    rewards = np.empty((1, lanes))
    zero = np.int64(0)
    for first in range(0, len(keys), lanes):
        own, totals = keys[first : first + lanes], returns[first : first + lanes]
        for lane in range(len(own)):
            set_controls(walker, thetas[first + lane], controls, lane)
            totals[lane] = 0.0
        begin(walker, own, frames)
        discount = 1.0
        for t in range(steps):
            here = (t & 1) * width
            advance(walker, controls, own, t, frames, here, width - here)
            evaluate(walker.reward, zero, frames, here, len(own), rewards, zero)
            for lane in range(len(own)):
                totals[lane] += discount * rewards[0, lane]
            discount *= walker.gamma


@kernel
def walk_frames(
    walker: LinearWalker, controls: Floats, keys: Keys, steps: int, frames: Floats
) -> None:
    """Fill the frames of steps 0 to `steps` − 1, and the state in the frame after them."""
    width = walker.dynamics.shape[1]
    begin(walker, keys, frames)
    for t in range(steps):
        advance(walker, controls, keys, t, frames, t * width, (t + 1) * width)


@kernel
def lanes_for(walker: LinearWalker, episodes: int, steps: int) -> int:
    n, width = walker.dynamics.shape
    entries = (steps + 1) * width + walker.layers * walker.actions * (n + 2)
    return max(min(LANES, episodes, MOST_ENTRIES // entries), 1)


@kernel
def new_frames(walker: LinearWalker, steps: int, lanes: int) -> Floats:
    n, width = walker.dynamics.shape
    frames = np.empty(((steps + 1) * width, lanes))
    for t in range(steps + 1):
        for lane in range(lanes):
            frames[t * width + n, lane] = 1.0
    return frames


@kernel
def new_controls(walker: LinearWalker, lanes: int) -> Floats:
    """Room for each lane's policy: per layer and action, its weights on (x, 1) and on its ε."""
    return np.empty((walker.layers * walker.actions, len(walker.start) + 2, lanes))


@kernel
def set_controls(walker: LinearWalker, theta: Floats, controls: Floats, lane: int) -> None:
    count, columns = walker.features.shape
    for row in range(len(controls)):
        for column in range(columns):
            total = 0.0
            for feature in range(count):
                total -= theta[row * count + feature] * walker.features[feature, column]
            controls[row, column, lane] = total
        if walker.stds:
            controls[row, columns, lane] = theta[len(controls) * count + row % walker.stds]


@kernel
def begin(walker: LinearWalker, keys: Keys, frames: Floats) -> None:
    """Draw the first state. The second frame is free, so the normals are kept there meanwhile."""
    n, width = walker.dynamics.shape
    for row in range(0, n, 2):
        # With n odd, the pair's spare number goes where the first action is about to be written.
        spare = width + row + 1 if row + 1 < n else n + 1
        fill_normals(keys, _FIRST_DRAW + row, frames, width + row, spare)
    combine(walker.start, frames, width, len(keys), frames, np.int64(0))


@kernel(fastmath={"contract"})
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
        own, u = min(t, walker.layers - 1) * m + action, here + n + 1 + action
        for lane in range(lanes):
            frames[u, lane] = controls[own, n, lane]
        for column in range(n):
            for lane in range(lanes):
                frames[u, lane] += controls[own, column, lane] * frames[here + column, lane]
        for lane in range(lanes if walker.stds else 0):
            frames[u, lane] += controls[own, n + 1, lane] * frames[u + m, lane]
    combine(walker.dynamics, frames, here, lanes, frames, to)


@kernel(fastmath={"contract"})
def combine(matrix: Floats, frames: Floats, here: int, lanes: int, out: Floats, to: int) -> None:
    """matrix @ the rows from `here` on, into the rows of `out` from `to` on."""
    for i in range(matrix.shape[0]):
        for lane in range(lanes):
            out[to + i, lane] = 0.0
        for j in range(matrix.shape[1]):
            factor = matrix[i, j]
            for lane in range(lanes if factor else 0):
                out[to + i, lane] += factor * frames[here + j, lane]


@kernel(fastmath={"contract"})
def evaluate(
    forms: Floats, t: int, frames: Floats, here: int, lanes: int, out: Floats, to: int
) -> None:
    """Step t's symmetric quadratic form of the rows from `here` on, into row `to` of `out`."""
    layer = min(t, len(forms) - 1)
    for lane in range(lanes):
        out[to, lane] = 0.0
    for i in range(forms.shape[1]):
        for j in range(i + 1):
            factor = forms[layer, i, j] * (1.0 if i == j else 2.0)
            for lane in range(lanes if factor else 0):
                out[to, lane] += factor * frames[here + i, lane] * frames[here + j, lane]
