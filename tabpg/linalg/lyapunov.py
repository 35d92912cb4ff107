"""X = C + F X Fᵀ for stacks of matrices, as a recursion over steps and as its fixed point.

Entries may be complex, for a complex step. No matrix's bits depend on the rest of its stack.
"""

import numpy as np

from tabpg.arrays import Floats
from tabpg.errors import ConvergenceError
from tabpg.jit import inner_kernel, kernel

# Up to this size, a call to BLAS takes longer than a product's plain loops.
_SMALL_MATRIX = 6
_MOST_DOUBLINGS = 64
# A power of F with no larger entry adds nothing, even where the dimensions' scales differ widely.
_NEGLIGIBLE = 1e-100


@np.errstate(over="ignore", invalid="ignore")
def lyapunov(F: Floats, C: Floats) -> Floats:
    """X = C + F X Fᵀ, for stacks of stable F. The solution is verified, or this raises."""
    X = _power_series(F, C)
    # Repeated squaring loses digits where F is far from normal, and refinement restores them.
    for _ in range(4):
        residual = C + F @ X @ F.mT - X
        size = _largest(abs(C) + abs(F) @ abs(X) @ abs(F).mT)
        verified = np.isfinite(size) & (_largest(residual) <= 1e-14 * F.shape[-1] * size)
        if verified.all():
            return (X + X.mT) / 2
        X = np.where(verified[..., None, None], X, X + _power_series(F, residual))
    raise ConvergenceError(
        "A Lyapunov equation failed its residual check. Use a more stable gain, or rescale the "
        "state so that its dimensions are of like size."
    )


def propagate(F: Floats, C: Floats, steps: int) -> Floats:
    """(k, steps, n, n): Xₜ = Cₜ + Fₜ Xₜ₋₁ Fₜᵀ from X₀ = C₀. F and C may have one step for all."""
    X = np.empty((len(F), steps, *F.shape[2:]), np.result_type(F, C))
    X[:] = C
    if F.shape[-1] <= _SMALL_MATRIX:
        _propagate_small(np.array(F, X.dtype, order="C"), X, np.empty(F.shape[2:], X.dtype))
        return X
    for t in range(1, steps):
        move = F[:, min(t, F.shape[1] - 1)]
        X[:, t] += move @ X[:, t - 1] @ move.mT
    return X


def _power_series(F: Floats, C: Floats) -> Floats:
    """Σ Fʲ C Fʲᵀ, doubling the number of terms each time."""
    n, dtype = F.shape[-1], np.result_type(F, C)
    if n <= _SMALL_MATRIX:
        powers, X = np.array(F, dtype, order="C"), np.empty(F.shape, dtype)
        X[:] = C
        _power_series_small(powers.reshape(-1, n, n), X.reshape(-1, n, n), np.empty((n, n), dtype))
        return X
    for _ in range(_MOST_DOUBLINGS):
        C = C + F @ C @ F.mT
        F = F @ F
        F[~(_largest(F) > _NEGLIGIBLE)] = 0
        if not np.count_nonzero(F):
            break
    return C


def _largest(matrices: Floats) -> Floats:
    return abs(matrices).max(axis=(-2, -1))


@kernel(_nrt=False)
def _propagate_small(F: Floats, X: Floats, spare: Floats) -> None:
    for row in range(len(X)):
        for t in range(1, X.shape[1]):
            _add_moved(F[row, min(t, F.shape[1] - 1)], X[row, t - 1], spare, X[row, t])


@kernel(_nrt=False)
def _power_series_small(powers: Floats, X: Floats, spare: Floats) -> None:
    """`X` begins as C, and `powers` as F, which is used up."""
    for row in range(len(X)):
        power = powers[row]
        for _ in range(_MOST_DOUBLINGS):
            _add_moved(power, X[row], spare, X[row])
            _multiply(power, power, spare)
            matters = False
            for i in range(len(power)):
                for j in range(len(power)):
                    power[i, j] = spare[i, j]
                    matters |= abs(spare[i, j]) > _NEGLIGIBLE
            if not matters:
                break


@inner_kernel()
def _add_moved(F: Floats, X: Floats, spare: Floats, out: Floats) -> None:
    """out += F X Fᵀ, where `out` may be X itself."""
    _multiply(F, X, spare)
    for i in range(len(F)):
        for j in range(len(F)):
            total = 0.0
            for k in range(len(F)):
                total += spare[i, k] * F[j, k]
            out[i, j] += total


@inner_kernel()
def _multiply(left: Floats, right: Floats, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            total = 0.0
            for k in range(len(out)):
                total += left[i, k] * right[k, j]
            out[i, j] = total
