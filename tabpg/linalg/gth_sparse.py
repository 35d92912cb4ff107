"""The subtraction-free elimination of `gth_dense`, for matrices whose factors stay sparse."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from tabpg.arrays import Floats, Integers
from tabpg.jit import inner_kernel, kernel
from tabpg.linalg.csr import CSR, from_scipy
from tabpg.linalg.triangular import Triangle, empty_triangle, sweep

MAX_FILL = 50_000_000
ROWS_PER_CALL = 4096


@dataclass(frozen=True)
class SparseFactors:
    """(I − lower) diag(pivots) (I − upper), with the states taken in `order`."""

    lower: Triangle
    upper: Triangle
    pivots: Floats
    order: Integers

    @property
    def singular(self) -> bool:
        return not (self.pivots > 0).all()

    def solve(self, right: Floats, transposed: bool) -> Floats:
        columns = np.ascontiguousarray(right[self.order].reshape(len(right), -1).T)
        triangles = (self.upper, self.lower) if transposed else (self.lower, self.upper)
        for x in columns:
            sweep(triangles[0], x, transposed)
            with np.errstate(all="ignore"):
                x /= self.pivots
            sweep(triangles[1], x, transposed)
        result = np.empty(right.shape)
        result[self.order] = columns.T.reshape(right.shape)
        return result


def eliminate(
    matrix: CSR, discount: float, leak: Floats, order: Integers, budget: float
) -> SparseFactors | None:
    """Factor I − discount·matrix, or give up after `budget` operations or at `MAX_FILL` entries."""
    size = len(leak)
    capacity = int(min(budget + len(matrix.data), MAX_FILL, size * size)) + size
    lower, upper = empty_triangle(size, capacity, True), empty_triangle(size, capacity, False)
    rank = np.empty(size, np.int32)
    rank[order] = np.arange(size)
    ranked = CSR(matrix.indptr, rank[matrix.indices], discount * matrix.data, size)
    order = order.astype(np.int32)
    pivots, leak = np.empty(size), leak[order]
    scratch = np.zeros(size), np.full(size, -1, np.int32), np.empty(size + 1, np.int32)
    for begin in range(0, size, ROWS_PER_CALL):
        span = begin, min(begin + ROWS_PER_CALL, size)
        budget = _eliminate_rows(
            ranked, order, span, leak, lower.rows, upper.rows, pivots, scratch, float(budget)
        )
        if budget < 0:
            return None
    return SparseFactors(lower, upper, pivots, order)


def envelope_work(matrix: CSR) -> float:
    """An upper bound on the operations that elimination takes in the states' own order."""
    size = len(matrix.indptr) - 1
    return _envelope_work(matrix, np.zeros((3, size), np.int32))


def good_order(matrix: sp.csr_array) -> Integers | None:
    """An order that keeps the factors sparse, or None if the links look random, so none will."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import spilu

    size = matrix.shape[0]
    links = sp.csr_array(matrix + matrix.T)
    order = reverse_cuthill_mckee(links, symmetric_mode=True)
    work = envelope_work(from_scipy(sp.csr_array(matrix[order][:, order])))
    if work <= 200 * (matrix.nnz + size):
        return order
    # A mesh has a band about √S wide. A tree has a wide one, but few links.
    if work > 16 * size**2 and links.nnz > 4 * size:
        return None
    # SciPy offers its minimum-degree ordering only through a factorisation, so ask for a crude one.
    dominant = sp.csc_array(links + sp.diags_array(1 + 2 * links.sum(axis=1)))
    crude = spilu(dominant, drop_tol=1, fill_factor=1, permc_spec="MMD_AT_PLUS_A")
    return np.argsort(crude.perm_c)


@kernel(_nrt=False)
def _envelope_work(matrix: CSR, scratch: Integers) -> float:
    row_starts, column_starts, seen = scratch[0], scratch[1], scratch[2]
    size = len(seen)
    for i in range(size):
        least = i
        for k in range(np.uint64(matrix.indptr[i]), np.uint64(matrix.indptr[i + 1])):
            j = np.uint32(matrix.indices[k])
            least = min(least, matrix.indices[k])
            if seen[j] == 0 and j > i:
                seen[j] = 1
                column_starts[i] += 1
        row_starts[least] += 1
    work, rows, columns = 0.0, 0, 0
    for i in range(size):
        rows += row_starts[i] - 1
        columns += column_starts[i] - seen[i]
        work += rows * (columns + 1.0)
    return work


@kernel(_nrt=False)
def _eliminate_rows(
    matrix: CSR,
    order: Integers,
    span: tuple[int, int],
    leak: Floats,
    L: CSR,
    U: CSR,
    pivots: Floats,
    scratch: tuple[Floats, Integers, Integers],
    budget: float,
) -> float:
    """Rows one at a time. `heap` yields the columns that are left of the diagonal in order."""
    row, seen, heap = scratch
    for i in range(*span):
        below, above, waiting = L.indptr[i], U.indptr[i], 0
        if budget < 0 or max(below, above) + len(leak) > len(L.indices):
            return -1.0
        seen[i] = i
        columns, weights, amount = matrix.indices, matrix.data, 1.0
        begin, end = matrix.indptr[order[i]], matrix.indptr[order[i] + 1]
        while True:
            budget -= end - begin
            for k in range(np.uint64(begin), np.uint64(end)):
                j = np.uint32(columns[k])
                if seen[j] != i:
                    seen[j], row[j] = i, 0.0
                    if j > i:
                        U.indices[above] = j
                        above += 1
                    else:
                        waiting += 1
                        _push(heap, waiting, columns[k])
                row[j] += amount * weights[k]
            if waiting == 0:
                break
            earlier = _pop(heap, waiting)
            waiting -= 1
            columns, weights, amount = U.indices, U.data, row[earlier]
            begin, end = U.indptr[earlier], U.indptr[earlier + 1]
            L.indices[below], L.data[below] = earlier, amount / pivots[earlier]
            leak[i] += L.data[below] * leak[earlier]
            below += 1
        pivots[i] = leak[i]
        for k in range(U.indptr[i], above):
            pivots[i] += row[U.indices[k]]
        for k in range(U.indptr[i], above):
            U.data[k] = row[U.indices[k]] / pivots[i]
        L.indptr[i + 1], U.indptr[i + 1] = below, above
    return max(budget, 0.0)


@inner_kernel()
def _push(heap: Integers, place: int, value: int) -> None:
    while place > 1 and heap[place // 2] > value:
        heap[place] = heap[place // 2]
        place //= 2
    heap[place] = value


@inner_kernel()
def _pop(heap: Integers, count: int) -> int:
    least, value, place = heap[1], heap[count], 1
    while 2 * place < count:
        child = 2 * place
        if child + 1 < count and heap[child + 1] < heap[child]:
            child += 1
        if heap[child] >= value:
            break
        heap[place], place = heap[child], child
    heap[place] = value
    return least
