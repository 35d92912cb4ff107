"""Kernels that evaluate a stationary policy on a small model, with a dense matrix and no BLAS.

Each takes (1, S, A) probabilities by state and rewards, and fills `worth`, the derivative of J in
each probability. Given a `worth` with no layers, it finds J alone. `compiled.evaluate` chooses.
"""

from typing import NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.exact.dense import factor, substitute, substitute_transposed
from tabpg.exact.tables import Tables, row_product
from tabpg.jit import kernel

# Over this many steps V dwarfs its own differences, so they are solved for separately.
LONG_EPISODE = 1e4
# An anchor is moved if another state of its class is visited this many times as often.
RARE_ANCHOR = 100.0


class DenseWork(NamedTuple):
    matrix: Floats
    vectors: Floats
    pinned: Flags


def dense_work(n_states: int) -> DenseWork:
    return DenseWork(
        np.empty((n_states, n_states)), np.empty((7, n_states)), np.empty(n_states, bool)
    )


@kernel
def _induce(
    model: Tables, pi: Floats, rewards: Floats, matrix: Floats, leak: Floats, mean: Floats
) -> None:
    """Fill `matrix` with −γP, `leak` with the row sums of I − γP, and `mean` with the rewards."""
    _, n_states, n_actions = pi.shape
    for s in range(n_states):
        for j in range(n_states):
            matrix[s, j] = 0.0
        stop = reward = acting = 0.0
        for a in range(n_actions):
            p, pair = pi[0, s, a], s * n_actions + a
            stop, reward, acting = (
                stop + p * model.stop[s, a],
                reward + p * rewards[0, s, a],
                acting + p,
            )
            for k in range(np.uint64(model.first[pair]), np.uint64(model.first[pair + 1])):
                matrix[s, np.uint32(model.next_state[k])] -= model.gamma * p * model.probability[k]
        leak[s], mean[s] = 1 - model.gamma + model.gamma * stop if acting else 1.0, reward


@kernel
def _has_untaken(model: Tables, pi: Floats, s: int) -> bool:
    """Whether an available action has probability 0. With closed classes, J can jump there."""
    for a in range(pi.shape[2]):
        pair = s * pi.shape[2] + a
        if pi[0, s, a] == 0 and (model.stop[s, a] > 0 or model.first[pair + 1] > model.first[pair]):
            return True
    return False


@kernel
def discounted(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, worth: Floats
) -> tuple[float, int]:
    """J, or nan, and the number of closed classes. Leaves V and rho in `work.vectors[:2]`."""
    _, n_states, n_actions = pi.shape
    matrix, vectors, pinned = work
    V, rho, leak, mean, rest = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    _induce(model, pi, rewards, matrix, leak, mean)
    for s in range(n_states):
        V[s], rho[s], rest[s] = mean[s], model.start[s], leak[s]
    closed = factor(matrix, rest, pinned)
    substitute(matrix, V)
    substitute_transposed(matrix, rho)
    J = length = 0.0
    busiest = 0
    for s in range(n_states):
        J, length = J + model.start[s] * V[s], length + rho[s]
        busiest = s if rho[s] > rho[busiest] else busiest
    if closed:
        # The visits that follow a visit to a pinned state are those within its class.
        for s in range(n_states):
            rest[s] = pinned[s] and rho[s] > 0
        substitute_transposed(matrix, rest)
        for s in range(n_states):
            if (rest[s] > 0 and mean[s] != 0) or (rho[s] > 0 and _has_untaken(model, pi, s)):
                J = np.nan
    level = V[busiest] if length > LONG_EPISODE and not closed else 0.0
    if level:
        for s in range(n_states):
            rest[s] = mean[s] - level * leak[s]
        substitute(matrix, rest)
    check = J
    for s in range(n_states * len(worth)):
        near = level != 0 and abs(rest[s]) < abs(V[s]) / 2
        values, shift = vectors[4 if near else 0], level if near else 0.0
        for a in range(n_actions):
            pair = s * n_actions + a
            later = row_product(model.first, model.next_state, model.probability, pair, values)
            lost = shift * (1 - model.gamma + model.gamma * model.stop[s, a])
            worth[0, s, a] = rho[s] * (rewards[0, s, a] - lost + model.gamma * later)
            check += worth[0, s, a]
    return J if abs(check) < np.inf else np.nan, closed


@kernel
def average(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, worth: Floats
) -> tuple[float, int]:
    """J, or nan, and the number of closed classes. The method is that of `average.LongRun`."""
    _, n_states, n_actions = pi.shape
    matrix, vectors, pinned = work
    V, law, leak, mean = vectors[0], vectors[1], vectors[2], vectors[3]
    gain, visits, row = vectors[4], vectors[5], vectors[6]
    _induce(model, pi, rewards, matrix, leak, mean)
    closed = factor(matrix, leak, pinned)
    rare = False
    for s in range(n_states):
        visits[s], law[s], gain[s], V[s] = model.start[s], 0.0, 0.0, 0.0
    substitute_transposed(matrix, visits)
    J = 0.0
    for anchor in range(n_states):
        if not pinned[anchor]:
            continue
        for s in range(n_states):
            row[s] = s == anchor
        substitute_transposed(matrix, row)
        total, busiest, share = 0.0, anchor, visits[anchor]
        for s in range(n_states):
            total += row[s]
            busiest = s if row[s] > row[busiest] else busiest
        class_gain = 0.0
        for s in range(n_states):
            if row[s] > 0:
                law[s], visits[s] = share * (row[s] / total), 0.0
                class_gain += row[s] / total * mean[s]
        J += share * class_gain
        J += 0 * total  # An overflow makes J nan.
        rare |= row[busiest] > RARE_ANCHOR
        gain[anchor], V[busiest] = class_gain, 1.0
    fates = closed
    for s in range(n_states):
        for a in range(n_actions):
            fates += model.stop[s, a] > 0
    for s in range(n_states if fates > 1 else 0):
        if law[s] > 0 and _has_untaken(model, pi, s):
            J = np.nan
    if not len(worth):
        return J, closed
    substitute(matrix, gain)
    if rare:
        _induce(model, pi, rewards, matrix, leak, mean)
        for s in range(n_states):
            leak[s] += V[s]
        factor(matrix, leak, pinned)
    for s in range(n_states):
        V[s] = mean[s] - gain[s]
    substitute(matrix, V)
    check = J
    for s in range(n_states):
        for a in range(n_actions):
            pair = s * n_actions + a
            later = row_product(model.first, model.next_state, model.probability, pair, V)
            worth[0, s, a] = law[s] * (rewards[0, s, a] + later)
            if visits[s] > 0:
                fate = row_product(model.first, model.next_state, model.probability, pair, gain)
                worth[0, s, a] += visits[s] * (fate - gain[s])
            check += worth[0, s, a]
    return J if abs(check) < np.inf else np.nan, closed


@kernel(fastmath={"reassoc", "contract"})
def finite_objective(model: Tables, pi: Floats, rewards: Floats, work: DenseWork) -> float:
    """J alone under a horizon, several times faster than by the sparse recursion."""
    matrix, vectors, _ = work
    n_states, mean = len(matrix), vectors[3]
    _induce(model, pi, rewards, matrix, vectors[2], mean)
    for s in range(n_states):
        vectors[0, s] = 0.0
    for t in range(model.horizon):
        later, now = np.uint64(t & 1), np.uint64(1 - (t & 1))
        for s in range(n_states):
            total = mean[s]
            for j in range(n_states):
                total -= matrix[s, j] * vectors[later, j]
            vectors[now, s] = total
    J = 0.0
    for s in range(n_states):
        J += model.start[s] * vectors[model.horizon & 1, s]
    return J
