import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import tabpg
from tabpg.exact import curvature
from tests import naive_exact as naive
from tests.naive import probabilities, scores


def slope_of_gradient(mdp, policy, direction, entropy):
    if isinstance(policy, tabpg.Direct):
        mean = (direction * mdp.offered).sum(1, keepdims=True) / mdp.offered.sum(1, keepdims=True)
        direction = (direction - mean) * mdp.offered
    ahead, behind = (
        tabpg.solve(mdp, policy.with_theta(policy.theta + step * direction), entropy).gradient
        for step in (1e-5, -1e-5)
    )
    return (ahead - behind) / 2e-5


@pytest.mark.parametrize(("objective", "kind"), naive.CASES)
@pytest.mark.parametrize("entropy", [0.0, 0.3])
def test_the_hessian_agrees_with_differences_of_gradients(objective, kind, entropy):
    mdp, policy = naive.random_case(objective, kind)
    solution = tabpg.solve(mdp, policy, entropy)
    for v in np.random.default_rng(0).normal(size=(2, *policy.theta.shape)):
        expected = slope_of_gradient(mdp, policy, v, entropy)
        assert_allclose(solution.hessian_product(v), expected, rtol=1e-6, atol=1e-7)
        assert_allclose(solution.hessian @ v.ravel(), expected.ravel(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(("objective", "kind"), naive.CASES)
def test_the_fisher_matrix_and_natural_gradient_follow_their_definitions(objective, kind):
    mdp, policy = naive.random_case(objective, kind)
    solution = tabpg.solve(mdp, policy)
    visits = [solution.rho]
    if mdp.horizon:
        visits = mdp.gamma ** np.arange(mdp.horizon)[:, None] * solution.marginals()
    twin = tabpg.Softmax(policy.gram @ policy.theta) if kind == "functional" else policy
    fisher = first_term = 0
    for t, rho in enumerate(visits):
        psi, weights = scores(mdp, twin, t), rho[:, None] * probabilities(mdp, twin, t)
        advantage = solution.advantage[t] if mdp.horizon else solution.advantage
        fisher += np.einsum("sa,sai,saj->ij", weights, psi, psi)
        first_term += np.einsum("sa,sai->i", weights * advantage, psi)
    inverse, v = np.linalg.pinv(fisher, 1e-12), np.arange(policy.theta.size)
    assert_allclose(solution.fisher, fisher, atol=1e-11)
    assert_allclose(solution.fisher_product(v), fisher @ v, atol=1e-9)
    natural = inverse @ solution.gradient.ravel()
    assert_allclose(solution.natural_gradient.ravel(), natural, rtol=1e-7, atol=1e-8)
    assert_allclose(solution.compatible_weights.ravel(), inverse @ first_term, rtol=1e-7, atol=1e-8)


def test_the_natural_gradient_of_a_nearly_certain_softmax_is_the_advantage():
    mdp = naive.certain({0: [(None, 1.0), (None, 4.0)]})
    assert_allclose(tabpg.solve(mdp, tabpg.Softmax([[200, 0]])).natural_gradient, [[-1.5, 1.5]])


def test_large_models_get_products_and_are_refused_matrices():
    mdp, rng = tabpg.garnet(5000, gamma=0.9), np.random.default_rng(0)
    policy, v = tabpg.Softmax(rng.normal(size=(5000, 4))), rng.normal(size=(5000, 4))
    solution = tabpg.solve(mdp, policy)
    for name in ("fisher", "hessian"):
        with pytest.raises(tabpg.TooLargeError, match=f"{name}_product"):
            getattr(solution, name)
    assert_allclose(
        solution.fisher_product(solution.natural_gradient), solution.gradient, atol=1e-15
    )
    assert_allclose(solution.hessian_product(v), slope_of_gradient(mdp, policy, v, 0.0), atol=1e-8)
    with pytest.raises(tabpg.TabpgError, match="shape"):
        solution.fisher_product([1, 2])


def test_many_sparse_features_are_fitted_by_iteration(monkeypatch):
    mdp = tabpg.garnet(100, gamma=0.9)
    policy = tabpg.Gibbs(sp.random_array((400, 60), density=0.05, rng=0), np.zeros(60))
    expected = tabpg.solve(mdp, policy).natural_gradient
    monkeypatch.setattr(curvature, "MAX_DENSE_FIT", 0)
    assert_allclose(tabpg.solve(mdp, policy).natural_gradient, expected, atol=1e-9)
