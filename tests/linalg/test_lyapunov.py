"""Sizes lie on both sides of the one at which plain loops give way to BLAS."""

import numpy as np
import pytest
from scipy.linalg import solve_discrete_lyapunov

from tabpg.errors import ConvergenceError
from tabpg.linalg.lyapunov import lyapunov, propagate

SIZES = [1, 2, 6, 7, 12]
RADII = np.array([0.0, 0.3, 0.9, 0.9999])


def stable_stack(size):
    rng = np.random.default_rng(size)
    F, root = rng.normal(size=(2, len(RADII), size, size))
    F *= (RADII / abs(np.linalg.eigvals(F)).max(axis=1))[:, None, None]
    return F, root @ root.mT


@pytest.mark.parametrize("size", SIZES)
def test_each_solution_is_scipys_and_has_the_same_bits_alone(size):
    F, C = stable_stack(size)
    for row, X in enumerate(lyapunov(F, C)):
        expected = solve_discrete_lyapunov(F[row], C[row], method="direct")
        assert abs(X - expected).max() <= 1e-10 * abs(expected).max()
        assert np.array_equal(X, lyapunov(F[[row]], C[[row]])[0])


@pytest.mark.parametrize("size", SIZES)
def test_a_complex_step_gives_the_derivative(size):
    F, C = (stack[2] for stack in stable_stack(size))
    direction = np.random.default_rng(0).normal(size=F.shape)
    pushed = direction @ solve_discrete_lyapunov(F, C) @ F.T
    expected = solve_discrete_lyapunov(F, pushed + pushed.T)
    found = lyapunov((F + 1e-30j * direction)[None], C[None])[0].imag / 1e-30
    assert abs(found - expected).max() <= 1e-10 * abs(expected).max()


@pytest.mark.parametrize("size", SIZES)
def test_the_recursion_sums_the_powers(size):
    F, C = stable_stack(size)
    powers = [np.linalg.matrix_power(F, t) for t in range(5)]
    expected = np.cumsum([power @ C @ power.mT for power in powers], axis=0).swapaxes(0, 1)
    np.testing.assert_allclose(propagate(F[:, None], C[:, None], 5), expected, atol=1e-9)


@pytest.mark.parametrize("size", SIZES)
def test_an_unstable_matrix_raises(size):
    F, C = stable_stack(size)
    with pytest.raises(ConvergenceError, match="residual check"):
        lyapunov(1.01 * F, C)
