"""The one sparse matrix that kernels take: compressed rows, under SciPy's names."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy import uint32, uint64
from numpy.typing import NDArray

from tabpg.arrays import Floats, frozen
from tabpg.jit import inner_kernel, kernel

_NO_INDICES = frozen(np.empty(0), np.int32)


class CSR(NamedTuple):
    """Row i holds `data[indptr[i]:indptr[i + 1]]`, in the columns that `indices` gives.

    `CSR()` has no `indptr`, and stands for "no matrix" in a kernel, which can't take None.
    """

    indptr: NDArray[np.int32] = _NO_INDICES
    indices: NDArray[np.int32] = _NO_INDICES
    data: Floats = frozen(np.empty(0))
    n_columns: int = 0


def as_csr(matrix: Floats | sp.csr_array | None) -> CSR:
    """Read-only rows whose columns are sorted and distinct. None gives `CSR()`."""
    if matrix is None:
        return CSR()
    rows = matrix if isinstance(matrix, sp.csr_array) else sp.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    indptr, indices = frozen(rows.indptr, np.int32), frozen(rows.indices, np.int32)
    return CSR(indptr, indices, frozen(rows.data), int(rows.shape[1]))


def empty_csr(size: int, capacity: int) -> CSR:
    """A square matrix for a kernel to fill. Room that is never written to takes no memory."""
    return CSR(np.zeros(size + 1, np.int32), np.empty(capacity, np.int32), np.empty(capacity), size)


def from_scipy(matrix: sp.csr_array) -> CSR:
    """The matrix's own arrays, in whatever order its entries lie."""
    indptr, indices = (np.asarray(each, np.int32) for each in (matrix.indptr, matrix.indices))
    return CSR(indptr, indices, matrix.data, int(matrix.shape[1]))


def to_scipy(matrix: CSR) -> sp.csr_array:
    shape = (len(matrix.indptr) - 1, matrix.n_columns)
    return sp.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=shape)


@kernel(inline="always")
def row_product(matrix: CSR, row: int | uint32, x: Floats) -> float:
    """One row times x. Unsigned indices skip the checks for wraparound."""
    total = 0.0
    for k in range(uint64(matrix.indptr[row]), uint64(matrix.indptr[row + 1])):
        total += matrix.data[k] * x[uint32(matrix.indices[k])]
    return total


@inner_kernel(fastmath={"reassoc", "contract"})
def long_row_product(matrix: CSR, row: uint64, pool: Floats, offset: uint64) -> float:
    """One row times the vector that begins at `pool[offset]`, vectorised for rows of features."""
    begin, end = uint64(matrix.indptr[row]), uint64(matrix.indptr[row + uint64(1)])
    total = 0.0
    if end - begin == uint64(matrix.n_columns):
        for column in range(uint64(matrix.n_columns)):
            total += matrix.data[begin + column] * pool[offset + column]
    else:
        for at in range(begin, end):
            total += matrix.data[at] * pool[offset + uint64(matrix.indices[at])]
    return total
