"""Small semidefinite systems, solved without BLAS so that threads don't compete for it."""

from tabpg.arrays import Floats
from tabpg.jit import inner_kernel

# Raising the diagonal by this share keeps rounding from making a singular matrix indefinite.
ROUNDING = 1e-11


@inner_kernel(fastmath={"reassoc", "contract"})
def solve_damped(matrix: Floats, share: float, damping: float, x: Floats) -> None:
    """Overwrite x with (M + share · diag M + damping · I)⁻¹ x. M's lower triangle is used up.

    An unknown whose row is all zeros comes out as 0.
    """
    size = len(x)
    for i in range(size):
        matrix[i, i] += share * matrix[i, i] + damping
        for j in range(i + 1):
            total = matrix[i, j]
            for k in range(j):
                total -= matrix[i, k] * matrix[j, k]
            # The diagonal holds the inverse of the factor's.
            matrix[i, j] = total * matrix[j, j] if j < i else total**-0.5 if total > 0 else 0.0
        for k in range(i):
            x[i] -= matrix[i, k] * x[k]
        x[i] *= matrix[i, i]
    for i in range(size - 1, -1, -1):
        x[i] *= matrix[i, i]
        for k in range(i):
            x[k] -= matrix[i, k] * x[i]
