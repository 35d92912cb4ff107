"""Stage 3 for any matrix of scores, and the choice among all the projectors."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy import uint32, uint64

from tabpg.arrays import Floats, Integers, aligned, frozen
from tabpg.jit import YES, inner_kernel, kernel
from tabpg.linalg.csr import CSR, as_csr
from tabpg.models.validation import Features
from tabpg.policies.bound import BoundPolicy
from tabpg.sampling.stages.accumulate import (
    BUFFER,
    EntryAccumulator,
    Sums,
    add_entry,
    add_rows,
)
from tabpg.sampling.stages.project import (
    MeanProjector,
    Projector,
    ScoreIndex,
    WeightedSteps,
    centre_table,
    policy_index,
    pool_steps,
    row_at,
    table_projector,
)
from tabpg.sampling.stages.walk import Trajectories
from tabpg.sampling.stages.weigh import NOTHING
from tabpg.vectors import VECTOR_LENGTH, add_multiple, on_stack

# A matrix with this share of its entries stored is treated as dense.
_DENSE_SHARE = 0.2
# Dense rows are summed this many columns at a time, which stay in registers, unless they are short.
_COLUMNS, _FEW_COLUMNS = 32, 8
# Eight vectors of sums keep the multipliers busy, and more would not fit in AVX2's registers.
_ACTIONS, _SHARED_COLUMNS = VECTOR_LENGTH // 2, 16


class ScoreMatrix(NamedTuple):
    """A matrix with a column per parameter, and the row of it that each step takes."""

    matrix: Features
    rows: ScoreIndex


def policy_projector(policy: BoundPolicy, steps: float, variance: bool) -> Projector:
    """For the policy's own scores. `steps` is about how many steps make up one estimate."""
    _ = policy.scale  # This refuses a policy that has no scores.
    if not variance:  # A mean needs no features, which for a network are its whole Jacobian.
        return MeanProjector(policy_index(policy), policy.probabilities.size, policy.project)
    if policy.features is None:
        return table_projector(policy, steps)
    shared = _shared_by_actions(policy.features, policy.mdp.n_actions)
    # Each estimate passes over all the rows, which must cost less than its steps' own features.
    if shared is not None and len(shared) <= steps * shared.shape[1]:
        return SharedFeatures(policy, shared)
    return score_projector(
        ScoreMatrix(policy.scores, policy_index(policy)), policy.shape, steps, True
    )


def score_projector(
    scores: ScoreMatrix, shape: tuple[int, ...], steps: float, variance: bool
) -> Projector:
    matrix = scores.matrix
    if not variance:
        return MeanProjector(
            scores.rows, matrix.shape[0], lambda weights: (weights @ matrix).reshape(shape)
        )
    if isinstance(matrix, np.ndarray):
        return DenseScores(matrix, scores.rows, shape)
    n_rows, size = matrix.shape
    if n_rows < matrix.nnz <= size and np.bincount(matrix.indices).max() == 1:
        return DisjointScores(scores, shape, steps)
    if _is_dense(matrix):
        return DenseScores(matrix.toarray(), scores.rows, shape)
    return SparseScores(scores, shape, steps)


def _is_dense(matrix: sp.csr_array) -> bool:
    return bool(matrix.nnz > _DENSE_SHARE * matrix.shape[0] * matrix.shape[1])


def _shared_by_actions(features: Features, n_actions: int) -> Floats | None:
    """Dense K if the features are K ⊗ I: each action has its own weights on one set of features."""
    if isinstance(features, np.ndarray) or features.shape[1] % n_actions:
        return None
    shared = features[::n_actions, ::n_actions]
    if features.nnz != n_actions * shared.nnz or not _is_dense(shared):
        return None
    dense = shared.toarray()
    others = (features[action::n_actions, action::n_actions] for action in range(1, n_actions))
    return dense if all(np.array_equal(other.toarray(), dense) for other in others) else None


class DenseScores(Projector):
    """Adds up a stored row of scores for each step."""

    def __init__(self, matrix: Floats, index: ScoreIndex, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.index, self._matrix = index, _padded(matrix)

    def cost(self, steps: float) -> float:
        return steps + (steps + 1) * self.size / 32

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        _add_dense(steps, group, self._matrix, sums)


class SharedFeatures(Projector):
    """For features K ⊗ I, such as a `Kernel` policy's.

    An estimate is K's rows times that of a table, so each visited observation takes one row of K
    per action, however often it was visited.
    """

    def __init__(self, policy: BoundPolicy, shared: Floats) -> None:
        n_actions = policy.mdp.n_actions
        super().__init__(policy.shape, n_actions)
        self.index = policy_index(policy, by_action=True)
        starts = range(0, shared.shape[1], _SHARED_COLUMNS)
        blocks = aligned(len(starts), len(shared), _SHARED_COLUMNS)
        for block, start in zip(blocks, starts, strict=True):
            columns = shared[:, start : start + _SHARED_COLUMNS]
            block[:, : columns.shape[1]] = columns
        self._blocks = frozen(blocks)
        self._centre = frozen(policy.centre.reshape(-1, n_actions).T)

    def cost(self, steps: float) -> float:
        return 2 * steps + (min(steps, self._centre.shape[1]) + 4) * self.size / 96

    def _add(self, sums: Sums, steps: WeightedSteps, group: int) -> None:
        _add_shared(steps, group, self._blocks, self._centre, sums)


class SparseScores(Projector):
    """Adds up sparse rows. `second` are further scores, which take weights of their own.

    Estimates are formed whole if they have few zeros, and else only where they are not 0.
    """

    def __init__(
        self,
        scores: ScoreMatrix,
        shape: tuple[int, ...],
        steps: float,
        second: ScoreMatrix | None = None,
    ) -> None:
        super().__init__(shape)
        channels = [scores] if second is None else [scores, second]
        self._matrices = tuple(as_csr(channel.matrix) for channel in channels)
        self._second_index = None if second is None else second.rows
        self._width = sum(len(rows.data) / (len(rows.indptr) - 1) for rows in self._matrices)
        self.index, self.whole = scores.rows, self.size <= 256 + 8 * steps * self._width
        self._entries = EntryAccumulator(shape)

    def empty(self) -> Sums:
        return super().empty() if self.whole else self._entries.empty()

    def moments(self, sums: Sums, n: int) -> tuple[Floats, Floats | None]:
        return super().moments(sums, n) if self.whole else self._entries.moments(sums, n)

    def cost(self, steps: float) -> float:
        if self.whole:
            return steps * (1 + self._width / 4) + self.size / 32
        return steps * (1 + self._width)

    def add(
        self,
        sums: Sums,
        trajectories: Trajectories,
        weights: Floats,
        group: int = 1,
        second: Floats = NOTHING,
    ) -> None:
        channels: tuple[WeightedSteps, ...] = (self.index.on(trajectories, weights),)
        if self._second_index is not None:
            channels += (self._second_index.on(trajectories, second),)
        if self.whole:
            _add_sparse_whole(channels, group, self._matrices, sums)
        else:
            _add_sparse_entries(channels, group, self._matrices, sums)


class DisjointScores(SparseScores):
    """For rows that share no parameter, such as the sums over all actions of a table's states.

    Each entry of an estimate is then a fixed multiple of one row's weight. So only the weights are
    accumulated, however long the rows are.
    """

    def __init__(self, scores: ScoreMatrix, shape: tuple[int, ...], steps: float) -> None:
        n_rows = scores.matrix.shape[0]
        identity = sp.eye_array(n_rows, format="csr")
        super().__init__(ScoreMatrix(identity, scores.rows), (n_rows,), steps)
        self._rows, self._theta_shape = sp.csr_array(scores.matrix), shape

    def moments(self, sums: Sums, n: int) -> tuple[Floats, Floats | None]:
        mean, deviations = super().moments(sums, n)
        assert deviations is not None
        return np.asarray(mean @ self._rows), np.asarray(deviations @ self._rows.power(2))

    def finish(self, vector: Floats) -> Floats:
        return vector.reshape(self._theta_shape)


def _padded(matrix: Floats) -> Floats:
    """With zeros, so that no row of a cache line or more straddles more lines than it must."""
    rows, columns = matrix.shape
    width = columns if columns < 8 else 8 * math.ceil(columns / 8)
    # The last row too is read to the end of a block.
    padded = aligned(rows + math.ceil(_COLUMNS / width), width)
    padded[:rows, :columns] = matrix
    return frozen(padded)


@inner_kernel()
def _combine_for_actions(blocks: Floats, listed: Integers, weights: Floats, out: Floats) -> None:
    """Sum the listed rows under each action's `weights`, and write the sums end to end.

    `blocks` is the matrix cut into (rows, `_SHARED_COLUMNS`) parts, each of which stays in cache.
    One read of a row serves several actions.
    """
    n_actions, width = len(weights), len(out) // len(weights)
    for index in range(len(blocks)):
        block, column = blocks[index], index * _SHARED_COLUMNS
        for first in range(0, n_actions, _ACTIONS):
            sums = on_stack(_ACTIONS, _SHARED_COLUMNS, np.float64)
            for k in range(len(listed)):
                row = listed[k]
                at = row * uint64(_SHARED_COLUMNS)
                for a in range(_ACTIONS):
                    weight = weights[uint64(min(first + a, n_actions - 1)), row]
                    add_multiple(sums[a], _SHARED_COLUMNS, weight, block, at)
            for a in range(min(_ACTIONS, n_actions - first)):
                for j in range(min(_SHARED_COLUMNS, width - column)):
                    out[uint64((first + a) * width + column + j)] = sums[a, j]


@kernel(_nrt=False)
def _add_dense(steps: WeightedSteps, group: int, matrix: Floats, sums: Sums) -> None:
    outcomes, begins, ends, weights, rows, stride = steps
    buffer, size, filled = sums[BUFFER:], sums.shape[1], 0
    for first in range(0, len(begins), group):
        for column in range(0, size, _COLUMNS):
            block = on_stack(1, _COLUMNS, np.float64)
            for episode in range(first, first + group):
                begin = uint64(begins[episode])
                for at in range(begin, uint64(ends[episode])):
                    row = row_at(rows, stride, outcomes[at], at - begin)
                    place = row * uint64(matrix.shape[1]) + uint64(column)
                    if size <= _FEW_COLUMNS:
                        add_multiple(block[0], _FEW_COLUMNS, weights[at], matrix, place)
                    else:
                        add_multiple(block[0], _COLUMNS, weights[at], matrix, place)
            for j in range(min(_COLUMNS, size - column)):
                buffer[filled, uint64(column + j)] = block[0, j]
        filled += 1
        if filled == len(buffer) or first + group == len(begins):
            add_rows(sums, buffer[:filled])
            filled = 0


@kernel
def _add_shared(
    steps: WeightedSteps, group: int, blocks: Floats, centre: Floats, sums: Sums
) -> None:
    n_actions, n_rows = centre.shape
    table, sizes, listed = np.zeros(centre.size), np.empty(n_rows), np.empty(n_rows, uint64)
    buffer, filled = sums[BUFFER:], 0
    for first in range(0, len(steps.begins), group):
        pool_steps(steps, first, first + group, table)
        centre_table(centre, table, sizes)
        for action in range(n_actions):  # A row that was not visited keeps a size of 0.
            for row in range(n_rows):
                sizes[row] = abs(sizes[row]) + abs(table[uint64(action * n_rows + row)])
        count = uint64(0)
        for row in range(n_rows):
            listed[count] = row
            count += uint64(sizes[row] != 0)
        _combine_for_actions(blocks, listed[:count], table.reshape(centre.shape), buffer[filled])
        for j in range(len(table)):
            table[j] = 0.0
        filled += 1
        if filled == len(buffer) or first + group == len(steps.begins):
            add_rows(sums, buffer[:filled])
            filled = 0


@inner_kernel()
def _scatter(steps: WeightedSteps, first: int, stop: int, matrix: CSR, estimate: Floats) -> None:
    """Add the weighted scores of some episodes' steps."""
    outcomes, begins, ends, weights, rows, stride = steps
    for episode in range(first, stop):
        begin = uint64(begins[episode])
        for at in range(begin, uint64(ends[episode])):
            row, weight = row_at(rows, stride, outcomes[at], at - begin), weights[at]
            for k in range(uint32(matrix.indptr[row]), uint32(matrix.indptr[row + uint64(1)])):
                estimate[uint32(matrix.indices[k])] += weight * matrix.data[k]


@kernel(_nrt=False)
def _add_sparse_whole(
    channels: tuple[WeightedSteps, ...], group: int, matrices: tuple[CSR, ...], sums: Sums
) -> None:
    count, buffer, filled = len(channels[0].begins), sums[BUFFER:], 0
    for first in range(0, count, group):
        for j in range(buffer.shape[1]):
            buffer[filled, j] = 0.0
        for c in range(len(channels)):
            _scatter(channels[c], first, first + group, matrices[c], buffer[filled])
        filled += 1
        if filled == len(buffer) or first + group == count:
            add_rows(sums, buffer[:filled])
            filled = 0


@kernel
def _add_sparse_entries(
    channels: tuple[WeightedSteps, ...], group: int, matrices: tuple[CSR, ...], sums: Sums
) -> None:
    """Pass on only what is not 0. A second visit finds its entries cleared, and lists nothing."""
    estimate = np.zeros(len(sums))
    listed, values = np.empty(len(sums) + 1, uint64), np.empty(len(sums) + 1)
    for first in range(0, len(channels[0].begins), group):
        for c in range(len(channels)):
            _scatter(channels[c], first, first + group, matrices[c], estimate)
        count = uint64(0)
        for c in range(len(channels)):
            outcomes, begins, ends, _, rows, stride = channels[c]
            indptr, indices = matrices[c].indptr, matrices[c].indices
            for episode in range(first, first + group):
                begin = uint64(begins[episode])
                for at in range(begin, uint64(ends[episode])):
                    row = row_at(rows, stride, outcomes[at], at - begin)
                    for k in range(uint32(indptr[row]), uint32(indptr[row + uint64(1)])):
                        j = uint32(indices[k])
                        listed[count], values[count], estimate[j] = j, estimate[j], 0.0
                        count += uint64(values[count] != 0)
        for i in range(count):
            add_entry(sums, listed[i], values[i], YES)
