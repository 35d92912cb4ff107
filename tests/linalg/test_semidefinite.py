import numpy as np
import pytest

from tabpg.linalg.semidefinite import damped_solution


def deficient_stack():
    """Matrices of rank 3, of sizes beside which a damping of 0.001 is large and small."""
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(3, 5, 3)) * np.array([1e-2, 1.0, 1e3])[:, None, None]
    matrices = roots @ roots.mT
    return matrices, matrices @ rng.normal(size=(3, 5, 1))


@pytest.mark.parametrize("damping", [0.0, 1e-30, 1e-3])
def test_each_solution_is_the_pseudo_inverses_and_has_the_same_bits_alone(damping):
    matrices, right = deficient_stack()
    found = damped_solution(matrices, right, damping)
    expected = np.linalg.pinv(matrices + damping * np.eye(5), rcond=1e-13) @ right
    np.testing.assert_allclose(found, expected, atol=1e-4 if damping > 1e-9 else 1e-11)
    np.testing.assert_allclose(found[:2], expected[:2], atol=1e-10)
    for row in range(len(found)):
        assert np.array_equal(found[[row]], damped_solution(matrices[[row]], right[[row]], damping))


@pytest.mark.parametrize("entry", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_spoils_its_own_solution_alone(entry):
    matrices, right = deficient_stack()
    matrices[1, 2, 2] = entry
    found = damped_solution(matrices, right, 1e-3)
    assert np.isnan(found[1]).all()
    assert np.isfinite(found[[0, 2]]).all()
