"""Kernels that evaluate a stationary policy on a small model, with a dense matrix and no BLAS.

Each takes (1, S, A) probabilities by state and rewards, and fills `dJ_dpi`. If that has no entries,
it finds J alone. `stacked` chooses among them.
"""

from typing import NamedTuple

import numpy as np

from tabpg.arrays import Flags, Floats, aligned
from tabpg.exact.one_step import Tables
from tabpg.exact.shaping import LONG_EPISODE, is_blurred, shape, shape_states
from tabpg.jit import NO, YES, ZERO, inner_kernel, kernel
from tabpg.linalg.csr import row_product
from tabpg.linalg.gth_dense import factor, substitute
from tabpg.vectors import add_multiple, on_stack

# An anchor is moved if another state of its class is visited this many times as often.
RARE_ANCHOR = 100.0
_COLUMNS = 16


class Results(NamedTuple):
    """A row for each of k policies. What is not wanted has a second axis of length 0."""

    J: Floats
    dJ_dpi: Floats  # (k, time_steps, S, A)
    visits: Floats  # (k, time_steps, S)
    V: Floats  # (k, H or 1, S)


class DenseWork(NamedTuple):
    matrix: Floats
    vectors: Floats
    pinned: Flags
    table: Floats


def dense_work(size: int, n_actions: int) -> DenseWork:
    flags, table = np.empty(size, bool), np.empty((1, size, n_actions))
    return DenseWork(np.empty((size, size)), np.empty((7, size)), flags, table)


class HorizonWork(NamedTuple):
    """Each row is by state, and padded with zeros to whole vectors."""

    moves: Floats  # γP
    arrivals: Floats  # γPᵀ
    values: Floats  # Vₜ, up to the horizon's own, which is 0.
    visits: Floats  # γᵗpₜ
    spare: Floats
    ones: Floats  # One for each step.


def horizon_work(size: int, horizon: int) -> HorizonWork:
    width = -(-size // _COLUMNS) * _COLUMNS
    rows = aligned(2 * size + 2 * horizon + 4, width)
    matrices, by_step = rows[: 2 * size], rows[2 * size : -3]
    return HorizonWork(
        moves=matrices[:size],
        arrivals=matrices[size:],
        values=by_step[horizon:],
        visits=by_step[:horizon],
        spare=rows[-3:],
        ones=np.ones(horizon),
    )


@kernel(_nrt=False)
def each_discounted(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, found: Results
) -> None:
    """`discounted`, for each row whose J is still nan."""
    rho = work.vectors[1]
    for row in range(len(pi)):
        if np.isnan(found.J[row]):
            paid, dJ_dpi = rewards[row % len(rewards)], found.dJ_dpi[row]
            J, closed, length = discounted(model, pi[row], paid, work, dJ_dpi)
            if len(dJ_dpi) and length > LONG_EPISODE:
                J = J if refine(model, pi[row], paid, work, dJ_dpi) else np.nan
            if closed:
                for s in range(len(rho)):
                    if rho[s] > 0 and (work.pinned[s] or _has_untaken(model, pi[row], s)):
                        J = np.nan
            # A closed class that is never reached leaves J as it is, but not V.
            found.J[row] = np.nan if closed and found.V.shape[1] else J
            keep_values(work.vectors, found.V[row])
            keep_values(work.vectors[1:], found.visits[row])


@kernel(_nrt=False)
def each_average(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, found: Results
) -> None:
    """`average` for each row. V is right only if nothing ends, and needs one closed class."""
    V, law = work.vectors[0], work.vectors[1]
    for row in range(len(pi)):
        paid = rewards[row % len(rewards)]
        J, closed = average(model, pi[row], paid, work, found.dJ_dpi[row])
        found.J[row] = np.nan if closed != 1 and found.V.shape[1] else J
        mean = 0.0
        for s in range(len(V)):
            mean += law[s] * V[s]
        for s in range(len(V)):
            V[s] -= mean
        keep_values(work.vectors, found.V[row])
        keep_values(work.vectors[1:], found.visits[row])


@kernel(_nrt=False)
def each_finite(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, timed: HorizonWork, found: Results
) -> None:
    """`finite` for each row."""
    for row in range(len(pi)):
        paid = rewards[row % len(rewards)]
        found.J[row] = finite(model, pi[row], paid, work, timed, found.V[row], found.dJ_dpi[row])
        keep_values(work.vectors, found.visits[row])


@inner_kernel()
def keep_values(source: Floats, out: Floats) -> None:
    """Fill `out`, which may have no rows, from the top left corner of `source`."""
    for t in range(out.shape[0]):
        for s in range(out.shape[1]):
            out[t, s] = source[t, s]


@inner_kernel()
def _induce(
    model: Tables, pi: Floats, rewards: Floats, matrix: Floats, leak: Floats, mean: Floats
) -> None:
    """Fill `matrix` with −γP, `leak` with the row sums of I − γP, and `mean` with the rewards."""
    P = model.transitions
    _, n_states, n_actions = pi.shape
    for s in range(n_states):
        for j in range(n_states):
            matrix[s, j] = 0.0
        stop = reward = acting = 0.0
        for a in range(n_actions):
            p, pair = pi[0, s, a], s * n_actions + a
            stop += p * model.stop[s, a]
            reward += p * rewards[0, s, a]
            acting += p
            for k in range(np.uint64(P.indptr[pair]), np.uint64(P.indptr[pair + 1])):
                matrix[s, np.uint32(P.indices[k])] -= model.gamma * p * P.data[k]
        leak[s] = 1 - model.gamma + model.gamma * stop if acting else 1.0
        mean[s] = reward


@inner_kernel()
def _has_untaken(model: Tables, pi: Floats, s: int) -> bool:
    """Whether an available action has probability 0. With closed classes, J can jump there."""
    P = model.transitions
    for a in range(pi.shape[2]):
        pair = s * pi.shape[2] + a
        if pi[0, s, a] == 0 and (model.stop[s, a] > 0 or P.indptr[pair + 1] > P.indptr[pair]):
            return True
    return False


@inner_kernel()
def _can_leave(model: Tables, members: Floats, s: int) -> bool:
    """Whether any action leaves a class, which then is closed only by a 0 or an underflow."""
    P = model.transitions
    n_actions = model.stop.shape[1]
    for a in range(n_actions):
        if model.stop[s, a] > 0:
            return True
    for k in range(P.indptr[s * n_actions], P.indptr[(s + 1) * n_actions]):
        if members[P.indices[k]] == 0:
            return True
    return False


@inner_kernel()
def _reshape(model: Tables, pi: Floats, factors: Floats, spare: Floats, table: Floats) -> None:
    """The second round of `shaping`."""
    for s in range(len(spare)):
        spare[s] = 0.0
        for a in range(pi.shape[2]):
            spare[s] += pi[0, s, a] * table[0, s, a]
    substitute(factors, spare, NO)
    shape(model, spare, table, table)


@kernel(_nrt=False)
def discounted(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, dJ_dpi: Floats
) -> tuple[float, int, float]:
    """J, or nan, the number of closed classes, and Σ rho. Leaves V and rho in `work.vectors[:2]`.

    Closed classes and long episodes are left to the caller, so that a first solve compiles quickly.
    """
    matrix, vectors, pinned, _ = work
    V, rho, leak = vectors[0], vectors[1], vectors[2]
    _induce(model, pi, rewards, matrix, leak, V)
    for s in range(len(V)):
        rho[s] = model.start[s]
    closed = factor(matrix, leak, pinned)
    substitute(matrix, V, NO)
    if closed or len(dJ_dpi):
        substitute(matrix, rho, YES)
    J = length = 0.0
    for s in range(len(V)):
        J += model.start[s] * V[s]
        length += rho[s]
    if len(dJ_dpi):
        shape_states(model, V, rewards, dJ_dpi, ZERO, len(V))
        for s in range(len(V)):
            for a in range(pi.shape[2]):
                dJ_dpi[0, s, a] *= rho[s]
    return J if abs(J) + length < np.inf else np.nan, closed, length


@kernel(_nrt=False)
def refine(model: Tables, pi: Floats, rewards: Floats, work: DenseWork, dJ_dpi: Floats) -> bool:
    """After `discounted`, find `dJ_dpi` again to twice the digits. Says whether those suffice."""
    V, rho, spare = work.vectors[0], work.vectors[1], work.vectors[2]
    shape(model, V, rewards, dJ_dpi)
    _reshape(model, pi, work.matrix, spare, dJ_dpi)
    for s in range(len(V)):
        spare[s] = rho[s] * abs(V[s])
        for a in range(pi.shape[2]):
            dJ_dpi[0, s, a] *= rho[s]
    return not is_blurred(pi, rewards, dJ_dpi, rho, spare)


@inner_kernel()
def average(
    model: Tables, pi: Floats, rewards: Floats, work: DenseWork, dJ_dpi: Floats
) -> tuple[float, int]:
    """J, or nan, and the number of closed classes. The method is that of `average.LongRun`."""
    _, n_states, n_actions = pi.shape
    matrix, vectors, pinned, choice = work
    V, law, leak, mean = vectors[0], vectors[1], vectors[2], vectors[3]
    gain, visits, row = vectors[4], vectors[5], vectors[6]
    _induce(model, pi, rewards, matrix, leak, mean)
    closed = factor(matrix, leak, pinned)
    rare, fates = False, closed
    for s in range(n_states):
        visits[s], law[s], gain[s], V[s] = model.start[s], 0.0, 0.0, 0.0
        for a in range(n_actions):
            fates += model.stop[s, a] > 0
    substitute(matrix, visits, YES)
    J = 0.0
    for anchor in range(n_states):
        if not pinned[anchor]:
            continue
        for s in range(n_states):
            row[s] = s == anchor
        substitute(matrix, row, YES)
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
    if not len(dJ_dpi):
        return J, closed
    substitute(matrix, gain, NO)
    if rare:
        _induce(model, pi, rewards, matrix, leak, mean)
        for s in range(n_states):
            leak[s] += V[s]
        factor(matrix, leak, pinned)
    for s in range(n_states):
        V[s] = mean[s] - gain[s]
    substitute(matrix, V, NO)
    for s in range(n_states):
        for a in range(n_actions):
            dJ_dpi[0, s, a], choice[0, s, a] = rewards[0, s, a] - gain[s], 0.0
    shape(model, V, dJ_dpi, dJ_dpi)
    _reshape(model, pi, matrix, row, dJ_dpi)
    if fates > 1:
        shape(model, gain, choice, choice)
        _reshape(model, pi, matrix, row, choice)
    for s in range(n_states):
        row[s] = law[s] * abs(V[s]) + (visits[s] * abs(gain[s]) if fates > 1 else 0.0)
        for a in range(n_actions):
            dJ_dpi[0, s, a] = law[s] * dJ_dpi[0, s, a] + visits[s] * choice[0, s, a]
    return np.nan if is_blurred(pi, rewards, dJ_dpi, law, row) else J, closed


@inner_kernel()
def finite(
    model: Tables,
    pi: Floats,
    rewards: Floats,
    work: DenseWork,
    timed: HorizonWork,
    V: Floats,
    dJ_dpi: Floats,
) -> float:
    """J under a horizon, several times faster than by the sparse recursion. V may have no rows."""
    matrix, rho, leak = work.matrix, work.vectors[0], work.vectors[1]
    moves, arrivals, values, visits, spare, ones = timed
    size, n_actions = len(matrix), pi.shape[2]
    mean, zeros, total = spare[0], spare[1], spare[2]
    _induce(model, pi, rewards, matrix, leak, mean)
    for s in range(size):
        for j in range(size):
            moves[s, j] = arrivals[j, s] = -matrix[s, j]
        visits[0, s] = model.start[s]
    # The two recursions share a loop, so that one goes on while the other waits for its last step.
    for t in range(model.horizon):
        back = model.horizon - 1 - t
        _combine(mean, values[back + 1], arrivals, values[back])
        if t and len(dJ_dpi):
            _combine(zeros, visits[t - 1], moves, visits[t])
    keep_values(values, V)
    J = 0.0
    for s in range(size):
        J += model.start[s] * values[0, s]
    if not len(dJ_dpi):
        return J
    _combine(zeros, ones, visits, total)
    for s in range(size):
        rho[s] = total[s]
    for s in range(size):
        _combine(zeros, visits[:, s], values[1:], total)
        for a in range(n_actions):
            pair = s * n_actions + a
            later = row_product(model.transitions, pair, total)
            dJ_dpi[0, s, a] = rho[s] * rewards[0, s, a] + model.gamma * later
    return J


@inner_kernel(forceinline=True)
def _combine(initial: Floats, weights: Floats, rows: Floats, out: Floats) -> None:
    """out = initial + weights @ rows."""
    count, width = rows.shape
    for column in range(0, width, _COLUMNS):
        # Each addition waits for the last to the same sums, so two sets of them take turns.
        even, odd = on_stack(1, _COLUMNS, np.float64), on_stack(1, _COLUMNS, np.float64)
        add_multiple(even, _COLUMNS, 1.0, initial, column)
        for pair in range(count // 2):
            i = 2 * pair
            add_multiple(even, _COLUMNS, weights[i], rows, i * width + column)
            add_multiple(odd, _COLUMNS, weights[i + 1], rows, (i + 1) * width + column)
        if count % 2:
            add_multiple(odd, _COLUMNS, weights[count - 1], rows, (count - 1) * width + column)
        add_multiple(even, _COLUMNS, 1.0, odd, 0)
        for j in range(_COLUMNS):
            out[np.uint64(column + j)] = even[0, j]
