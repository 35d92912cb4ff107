"""Stacks of small semidefinite systems, which may be singular."""

import numpy as np

from tabpg.arrays import Floats

# With a unit diagonal, an eigenvalue below this times the size is rounding.
RANK_CUTOFF = 1e-14
# Damping of this share of the largest entry is far beyond the reach of rounding.
_AMPLE_DAMPING = 1e-8


def damped_solution(matrices: Floats, right: Floats, damping: float) -> Floats:
    """The `shortest_solution` for matrices + damping · I, with a `right` for each matrix.

    Ample damping leaves no rank to find, and elimination is then several times as fast.
    """
    damped = matrices + damping * np.eye(matrices.shape[-1])
    regular = _AMPLE_DAMPING * abs(damped).max(axis=(-2, -1)) < damping
    solutions = np.empty(right.shape)
    if regular.any():
        solutions[regular] = np.linalg.solve(damped[regular], right[regular])
    if not regular.all():
        solutions[~regular] = shortest_solution(damped[~regular], right[~regular])
    return solutions


def shortest_solution(matrices: Floats, right: Floats) -> Floats:
    """matrices⁺ @ right, for (..., n, n) and (..., n, columns). Rank is judged free of units.

    A matrix that is not finite gives nan.
    """
    finite = np.isfinite(matrices).all(axis=(-2, -1), keepdims=True)
    matrices, right = np.where(finite, matrices, 0.0), np.where(finite, right, np.nan)
    diagonal = np.diagonal(matrices, axis1=-2, axis2=-1)[..., None]
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
    values, vectors = np.linalg.eigh(matrices / scale / scale.mT)
    kept = values[..., None, :] > RANK_CUTOFF * values.shape[-1]
    basis = vectors / scale
    solution = basis / np.where(kept, values[..., None, :], np.inf) @ (basis.mT @ right)
    if kept.all():
        return solution
    # Eigenvalues ascend, so the columns that were not kept come first and span the null space.
    null = np.linalg.qr(basis)[0] * ~kept
    return solution - null @ (null.mT @ solution)
