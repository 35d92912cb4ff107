"""Σ (cP)ⁿ b on many threads, for a large chain that mixes quickly.

A preconditioner's sweeps go row after row, whereas a plain product can be shared out. In a chain
with random links each term soon is a fixed multiple λ of the last, and the rest of the series is
then that term over 1 − λ. The error is bounded from the true residual, as in `bicgstab`.
"""

import numpy as np
import scipy.sparse as sp
from numpy import uint64

from tabpg.arrays import Floats
from tabpg.jit import kernel
from tabpg.linalg.bicgstab import ACCEPTED, AIM, EPSILON
from tabpg.linalg.csr import CSR, from_scipy, row_product
from tabpg.threads import Team

# A start in one state takes some sweeps to spread. After those, if five sweeps don't shrink the
# residual to this share of itself, the chain is left to the preconditioner.
SPREADING_SWEEPS, SLOW = 16, 0.05
MOST_SWEEPS = 80


class Series:
    """Solves with I − discount·matrix, whose inverse has no row sum above `longest_time`."""

    def __init__(
        self, matrix: sp.csr_array, discount: float, longest_time: float, team: Team
    ) -> None:
        self._matrix, self._discount, self._longest_time = matrix, discount, longest_time
        self._team = team

    def solve(self, right: Floats, transposed: bool) -> tuple[Floats, float] | None:
        """The solution and a bound on its error, or None if the chain mixes too slowly."""
        blocks = dict(self._team.run(self._block, transposed))
        scale = float(abs(right).max()) or 1.0
        right = right / scale
        total, term, later = np.zeros(len(right)), right.copy(), np.empty(len(right))
        ratio = 0.0
        residuals: list[float] = []
        for sweep in range(MOST_SWEEPS):
            sums = self._sweep(blocks, term, ratio, total, later)
            residual, length = _norms(sums, transposed)
            if residual <= max(AIM / self._longest_time, 8 * EPSILON) * length:
                break
            if sweep >= SPREADING_SWEEPS and not residual <= SLOW * residuals[-5]:
                return None
            products, squares = sums[:, :2].sum(axis=0)
            ratio = min(products / squares, 1 - 1 / self._longest_time)
            term, later = later, term
            residuals.append(residual)
        else:
            return None
        x = total + term * (ratio / (1 - ratio))
        self._sweep(blocks, x, 0.0, total, later)
        order = 1 if transposed else np.inf
        residual, length = np.linalg.norm(right + later - x, order), np.linalg.norm(x, order)
        widest = max(int(np.diff(rows.indptr).max()) for rows in blocks.values())
        error = float(self._longest_time * (residual + (widest + 4) * EPSILON * length))
        return (x * scale, error * scale) if error <= ACCEPTED * length else None

    def _block(self, transposed: bool, begin: int, end: int) -> tuple[int, CSR]:
        """The first row of a thread's share, and its rows of the matrix or of the transpose."""
        if transposed:
            return begin, from_scipy(self._matrix[:, begin:end].T.tocsr())
        rows = from_scipy(self._matrix)
        return begin, rows._replace(indptr=rows.indptr[begin : end + 1])

    def _sweep(
        self, blocks: dict[int, CSR], term: Floats, ratio: float, total: Floats, later: Floats
    ) -> Floats:
        def advance(begin: int, _: int) -> tuple[float, ...]:
            return _advance(blocks[begin], begin, self._discount, term, ratio, total, later)

        return np.array(self._team.run(advance))


def _norms(sums: Floats, transposed: bool) -> Floats:
    """Of the residual and of x: the sum of entries for the transpose, and else the largest."""
    return sums[:, 2:4].sum(axis=0) if transposed else sums[:, 4:].max(axis=0)


@kernel(_nrt=False, fastmath={"contract"})
def _advance(
    rows: CSR, begin: int, discount: float, term: Floats, ratio: float, total: Floats, later: Floats
) -> tuple[float, ...]:
    """In some rows, add `term` to `total` and write the next term to `later`.

    Returns the two inner products that give the terms' ratio. Then, for the x that the present
    `ratio` extrapolates to, the summed and the largest size of its residual and of itself.
    """
    products = squares = residual_sum = x_sum = residual_peak = x_peak = 0.0
    reach = 1 / (1 - ratio)
    for row in range(len(rows.indptr) - 1):
        i = uint64(begin + row)
        later[i] = discount * row_product(rows, row, term)
        products += later[i] * term[i]
        squares += term[i] * term[i]
        residual, x = abs(later[i] - ratio * term[i]) * reach, abs(total[i] + term[i] * reach)
        residual_sum, x_sum = residual_sum + residual, x_sum + x
        residual_peak, x_peak = max(residual_peak, residual), max(x_peak, x)
        total[i] += term[i]
    return products, squares, residual_sum, x_sum, residual_peak, x_peak
