"""J and dJ/dπ for many policies at once, with one in each lane of the vector unit.

A small model's rows are too short to fill a vector, so the policies make up the last axis instead.
This is the ordinary case of `small.discounted`. It leaves J as nan in every other: a closed class,
an overflow, or episodes so long that the advantages need a second round.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32, uint64

from tabpg.arrays import Flags, Floats
from tabpg.exact.one_step import Tables
from tabpg.exact.shaping import LONG_EPISODE
from tabpg.exact.small import Results
from tabpg.jit import inner_kernel, kernel
from tabpg.models.mdp import MDP

LANES = 64
# Beyond these a block outgrows the cache, and one policy at a time is as quick.
MOST_STATES, MOST_PAIRS = 32, 1024


class Lanes(NamedTuple):
    """Scratch space, with the lanes last. `matrix` holds γP, and then its factors."""

    pi: Floats
    matrix: Floats
    leak: Floats
    V: Floats
    rho: Floats
    spare: Floats


def suits(mdp: MDP) -> bool:
    fits = mdp.n_states <= MOST_STATES and mdp.available.size <= MOST_PAIRS
    return fits and not mdp.horizon and not mdp.average


@kernel
def evaluate_lanes(model: Tables, ends: Flags, pi: Floats, found: Results) -> None:
    """Fill `found` for each of the (k, 1, S, A) tables."""
    count, _, size, n_actions = pi.shape
    width = min(count, LANES)
    by_state = np.empty((3, size, width))
    block = Lanes(
        pi=np.empty((size, n_actions, width)),
        matrix=np.empty((size, size, width)),
        leak=by_state[0],
        V=by_state[1],
        rho=by_state[2],
        spare=np.empty((2, width)),
    )
    for begin in range(0, count, LANES):
        # The last block reaches back over its neighbour, so as to be full.
        first = min(begin, count - width)
        _induce(model, ends, pi, first, block)
        _solve(block)
        _report(model, block, first, found)
        if found.dJ_dpi.shape[1]:
            _weigh(model, block, first, found.dJ_dpi)


@inner_kernel()
def _fill(out: Floats, value: float) -> None:
    for lane in range(len(out)):
        out[lane] = value


@inner_kernel(fastmath={"contract"})
def _add(out: Floats, factor: float, x: Floats) -> None:
    for lane in range(len(out)):
        out[lane] += factor * x[lane]


@inner_kernel(fastmath={"contract"})
def _add_product(out: Floats, x: Floats, y: Floats) -> None:
    for lane in range(len(out)):
        out[lane] += x[lane] * y[lane]


@inner_kernel()
def _multiply(out: Floats, x: Floats) -> None:
    for lane in range(len(out)):
        out[lane] *= x[lane]


@inner_kernel()
def _induce(model: Tables, ends: Flags, pi: Floats, first: int, block: Lanes) -> None:
    """Fill the matrix and the leak, V with the mean rewards, and rho with the start."""
    P = model.transitions
    size, n_actions, width = block.pi.shape
    for s in range(size):
        for j in range(size):
            _fill(block.matrix[s, j], 0.0)
        _fill(block.leak[s], 1.0 if ends[s] else 1 - model.gamma)
        _fill(block.V[s], 0.0)
        _fill(block.rho[s], model.start[s])
        for a in range(n_actions):
            p, pair = block.pi[s, a], s * n_actions + a
            for lane in range(width):
                p[lane] = pi[uint64(first + lane), 0, s, a]
            _add(block.leak[s], model.gamma * model.stop[s, a], p)
            _add(block.V[s], model.reward[s, a], p)
            for k in range(uint64(P.indptr[pair]), uint64(P.indptr[pair + 1])):
                target = uint32(P.indices[k])
                _add(block.matrix[s, target], model.gamma * P.data[k], p)


@inner_kernel()
def _solve(block: Lanes) -> None:
    """The elimination of `gth_dense`, applied to V and rho. The diagonal gets 1 / pivot."""
    matrix, leak, V, rho = block.matrix, block.leak, block.V, block.rho
    size = uint64(len(V))
    for k in range(size):
        after, inverse = k + uint64(1), matrix[k, k]
        _fill(inverse, 0.0)
        _add(inverse, 1.0, leak[k])
        for j in range(after, size):
            _add(inverse, 1.0, matrix[k, j])
        for lane in range(len(inverse)):
            inverse[lane] = 1 / inverse[lane]
        _multiply(rho[k], inverse)
        for i in range(after, size):
            share = matrix[i, k]
            _multiply(share, inverse)
            _add_product(leak[i], share, leak[k])
            _add_product(V[i], share, V[k])
            _add_product(rho[i], matrix[k, i], rho[k])
            for j in range(after, size):
                _add_product(matrix[i, j], share, matrix[k, j])
    for back in range(len(V)):
        row = uint64(len(V) - 1 - back)
        for j in range(row + uint64(1), size):
            _add_product(V[row], matrix[row, j], V[j])
            _add_product(rho[row], matrix[j, row], rho[j])
        _multiply(V[row], matrix[row, row])


@inner_kernel()
def _report(model: Tables, block: Lanes, first: int, found: Results) -> None:
    """Write J, and V and the visits if they are wanted."""
    J, length = block.spare[0], block.spare[1]
    _fill(J, 0.0)
    _fill(length, 0.0)
    for s in range(len(block.V)):
        _add(J, model.start[s], block.V[s])
        _add(length, 1.0, block.rho[s])
    for lane in range(len(J)):
        row = uint64(first + lane)
        ordinary = abs(J[lane]) < np.inf and length[lane] <= LONG_EPISODE
        found.J[row] = J[lane] if ordinary else np.nan
        if found.V.shape[1]:
            for s in range(len(block.V)):
                found.V[row, 0, s] = block.V[s, lane]
        if found.visits.shape[1]:
            for s in range(len(block.V)):
                found.visits[row, 0, s] = block.rho[s, lane]


@inner_kernel(fastmath={"contract"})
def _weigh(model: Tables, block: Lanes, first: int, dJ_dpi: Floats) -> None:
    """rho times the advantage, which is formed as in `shaping`."""
    P = model.transitions
    size, n_actions, width = block.pi.shape
    advantage = block.spare[0]
    for s in range(size):
        here = block.V[s]
        for a in range(n_actions):
            pair = s * n_actions + a
            _fill(advantage, model.reward[s, a])
            _add(advantage, -(1 - model.gamma + model.gamma * model.stop[s, a]), here)
            for k in range(uint64(P.indptr[pair]), uint64(P.indptr[pair + 1])):
                there = block.V[uint32(P.indices[k])]
                chance = model.gamma * P.data[k]
                for lane in range(width):
                    advantage[lane] += chance * (there[lane] - here[lane])
            for lane in range(width):
                dJ_dpi[uint64(first + lane), 0, s, a] = block.rho[s, lane] * advantage[lane]
