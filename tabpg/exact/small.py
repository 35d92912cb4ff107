"""Kernels that evaluate a stationary policy on a small model, with a dense matrix and no BLAS.

Each takes (1, S, A) probabilities by state and rewards, and fills `worth`, the derivative of J in
each probability. Given a `worth` with no layers, it finds J alone. `compiled.evaluate` chooses.
"""

from typing import NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats
from tabpg.exact.dense import factor, substitute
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


@kernel(_nrt=False)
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


@kernel(_nrt=False)
def _has_untaken(model: Tables, pi: Floats, s: int) -> bool:
    """Whether an available action has probability 0. With closed classes, J can jump there."""
    for a in range(pi.shape[2]):
        pair = s * pi.shape[2] + a
        if pi[0, s, a] == 0 and (model.stop[s, a] > 0 or model.first[pair + 1] > model.first[pair]):
            return True
    return False


@kernel(_nrt=False)
def _can_leave(model: Tables, members: Floats, s: int) -> bool:
    """Whether any action leaves a class, which then is closed only by a 0 or an underflow."""
    n_actions = model.stop.shape[1]
    for a in range(n_actions):
        if model.stop[s, a] > 0:
            return True
    for k in range(model.first[s * n_actions], model.first[(s + 1) * n_actions]):
        if members[model.next_state[k]] == 0:
            return True
    return False


@kernel(_nrt=False)
def look_ahead(
    model: Tables, rewards: Floats, V: Floats, rest: Floats, level: float, rho: Floats, out: Floats
) -> float:
    """Fill `out` with rho·Q, up to a constant in each state, and return its sum.

    `rest` is V − level, solved for in its own right. It stands in for V wherever it is smaller.
    """
    _, n_states, n_actions = out.shape
    total = 0.0
    for s in range(n_states):
        near = level != 0 and abs(rest[s]) < abs(V[s]) / 2
        values, shift = rest if near else V, level if near else 0.0
        for a in range(n_actions):
            pair = s * n_actions + a
            later = row_product(model.first, model.next_state, model.probability, pair, values)
            lost = shift * (1 - model.gamma + model.gamma * model.stop[s, a])
            out[0, s, a] = rho[s] * (rewards[0, s, a] - lost + model.gamma * later)
            total += out[0, s, a]
    return total


@kernel(_nrt=False)
def discounted(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, worth: Floats
) -> tuple[float, int]:
    """J, or nan, and the number of closed classes. Leaves V and rho in `work.vectors[:2]`."""
    matrix, vectors, pinned = work
    V, rho, leak, mean, rest = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    _induce(model, pi, rewards, matrix, leak, mean)
    for s in range(len(V)):
        V[s], rho[s], rest[s] = mean[s], model.start[s], leak[s]
    closed = factor(matrix, rest, pinned)
    substitute(matrix, V, False)
    if closed or len(worth):
        substitute(matrix, rho, True)
    J = length = level = peak = 0.0
    for s in range(len(V)):
        J, length = J + model.start[s] * V[s], length + rho[s]
        if rho[s] > peak:
            peak, level = rho[s], V[s]
    for s in range(len(V) if closed else 0):
        if rho[s] > 0 and (pinned[s] or _has_untaken(model, pi, s)):
            J = np.nan
    if closed or length <= LONG_EPISODE:
        level = 0.0
    else:
        for s in range(len(V)):
            rest[s] = mean[s] - level * leak[s]
        substitute(matrix, rest, False)
    check = look_ahead(model, rewards, V, rest, level, rho, worth) if len(worth) else 0.0
    return J if abs(J + check) < np.inf else np.nan, closed


@kernel(_nrt=False)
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
    rare, fates = False, closed
    for s in range(n_states):
        visits[s], law[s], gain[s], V[s] = model.start[s], 0.0, 0.0, 0.0
        for a in range(n_actions):
            fates += model.stop[s, a] > 0
    substitute(matrix, visits, True)
    J = 0.0
    for anchor in range(n_states):
        if not pinned[anchor]:
            continue
        for s in range(n_states):
            row[s] = s == anchor
        substitute(matrix, row, True)
        total, busiest, share = 0.0, anchor, visits[anchor]
        for s in range(n_states):
            total += row[s]
            busiest = s if row[s] > row[busiest] else busiest
        class_gain = 0.0
        for s in range(n_states):
            if row[s] > 0:
                law[s], visits[s] = share * (row[s] / total), 0.0
                class_gain += row[s] / total * mean[s]
                if fates > 1 and share > 0 and _can_leave(model, row, s):
                    J = np.nan
        J += share * class_gain
        J += 0 * total  # An overflow makes J nan.
        rare |= row[busiest] > RARE_ANCHOR
        gain[anchor], V[busiest] = class_gain, 1.0
    if not len(worth):
        return J, closed
    substitute(matrix, gain, False)
    if rare:
        _induce(model, pi, rewards, matrix, leak, mean)
        for s in range(n_states):
            leak[s] += V[s]
        factor(matrix, leak, pinned)
    for s in range(n_states):
        V[s] = mean[s] - gain[s]
    substitute(matrix, V, False)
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


@kernel(_nrt=False, fastmath={"reassoc", "contract"})
def finite(
    model: Tables,
    pi: Floats,
    rewards: Floats,
    work: DenseWork,
    V: Floats,
    history: Floats,
    worth: Floats,
) -> float:
    """J under a horizon, several times faster than by the sparse recursion.

    V is (H + 1, S) with a last row of zeros. `history` is (2, S, H): room for γᵗpₜ and Vₜ₊₁.
    """
    matrix, vectors, _ = work
    size, n_actions = len(matrix), pi.shape[2]
    now, after, rho, mean = vectors[0], vectors[1], vectors[2], vectors[3]
    _induce(model, pi, rewards, matrix, after, mean)
    for t in range(model.horizon - 1, -1, -1):
        for s in range(size):
            total = mean[s]
            for j in range(size):
                total -= matrix[s, j] * V[t + 1, j]
            V[t, s] = total
    J = 0.0
    for s in range(size):
        J, now[s], rho[s] = J + model.start[s] * V[0, s], model.start[s], 0.0
    if not len(worth):
        return J
    for s in range(size):
        for j in range(s):
            matrix[s, j], matrix[j, s] = matrix[j, s], matrix[s, j]
    for t in range(model.horizon):
        for s in range(size):
            total = 0.0
            for j in range(size):
                total -= matrix[s, j] * now[j]
            after[s], rho[s] = total, rho[s] + now[s]
            history[0, s, t], history[1, s, t] = now[s], V[t + 1, s]
        now, after = after, now
    for s in range(size):
        for j in range(size):
            total = 0.0
            for t in range(model.horizon):
                total += history[0, s, t] * history[1, j, t]
            after[j] = total
        for a in range(n_actions):
            pair = s * n_actions + a
            later = row_product(model.first, model.next_state, model.probability, pair, after)
            worth[0, s, a] = rho[s] * rewards[0, s, a] + model.gamma * later
    return J
