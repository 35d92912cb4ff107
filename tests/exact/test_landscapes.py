import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.exact.compiled import evaluate, problem, workspace
from tests import naive_exact as naive


@pytest.mark.parametrize(("objective", "kind"), naive.CASES)
@pytest.mark.parametrize("entropy", [0.0, 0.3])
def test_the_kernel_agrees_with_complex_steps(objective, kind, entropy):
    mdp, policy = naive.random_case(objective, kind, seed=3)
    bound, gradient = policy.on(mdp), np.empty(policy.theta.size)
    shared, work, theta = problem(bound, entropy), workspace(bound), policy.theta.ravel()
    J = naive.objective(mdp, policy, entropy=entropy)
    for wanted in (gradient, gradient[:0], gradient):
        assert_allclose(evaluate(shared, theta, work, wanted), J, rtol=1e-11)
    assert_allclose(gradient, naive.gradient(mdp, policy, entropy).ravel(), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("states", [15, 16, 17, 35])
@pytest.mark.parametrize("horizon", [1, 6])
def test_dense_steps_under_a_horizon_at_any_width(states, horizon):
    mdp = tabpg.garnet(states, 2, 8, gamma=0.9, horizon=horizon, terminal=[1])
    thetas = np.random.default_rng(states).normal(size=(2, states, 2))
    assert len(workspace(tabpg.Softmax(thetas[0]).on(mdp)).dense.matrix) == states
    found = tabpg.landscape(mdp, None, thetas)
    for theta, J, gradient in zip(thetas, found.J, found.gradient, strict=True):
        assert_allclose(J, naive.objective(mdp, tabpg.Softmax(theta)), rtol=1e-11)
        assert_allclose(gradient, naive.gradient(mdp, tabpg.Softmax(theta)), atol=1e-11)


def test_the_corridor_over_a_grid():
    thetas = np.stack(np.meshgrid(np.linspace(-30, 30, 201), np.linspace(-3, 3, 50)), axis=-1)
    result = tabpg.landscape(naive.corridor(), None, thetas)
    odds = np.exp(thetas[..., 0] - thetas[..., 1])
    assert_allclose(result.J, -6 - 4 / odds - 2 * odds, rtol=1e-12)
    assert_allclose(result.gradient[..., 0], 4 / odds - 2 * odds, rtol=1e-10)
    assert result.thetas.shape == thetas.shape and "10,050 points" in repr(result)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Raised only when the JIT is off.
@pytest.mark.parametrize("options", [{}, {"average": True}])
def test_an_escape_too_rare_for_a_float_is_not_taken_for_none(options):
    """The last state is reached for certain, after some 1e500 steps."""
    moves = {s: [(s + 1, 0.0), (max(s - 1, 0), 0.0)] for s in range(50)}
    moves[50] = [(50 if options else None, 1.0)] * 2
    mdp = naive.certain(moves, observation=np.zeros(51), **options)
    assert_allclose(tabpg.landscape(mdp, None, [[[0, 0.5]], [[0, 23]]]).J, [1, np.nan])


def test_a_large_model_is_solved_point_by_point():
    mdp, policy = naive.random_case("discounted", "gibbs", states=140)
    result = tabpg.landscape(mdp, policy, [policy.theta, 0 * policy.theta])
    assert_allclose(result.J, [naive.objective(mdp, policy, theta) for theta in result.thetas])


def test_points_with_no_j_are_nan_and_bad_ones_are_refused():
    mdp, policy = (
        naive.corridor(observation=[0, 0, 0, 0], features=None),
        tabpg.Direct([[0.5, 0.5]]),
    )
    result = tabpg.landscape(mdp, policy, [[[0, 1]], [[0.5, 0.5]], [[1, 0]]])
    assert_allclose(result.J, [np.nan, -12, np.nan])
    assert "nan at 2 points" in repr(result)
    assert tabpg.landscape(mdp, policy, np.empty((0, 1, 2))).J.shape == (0,)
    with pytest.raises(tabpg.NeverEndsError):
        tabpg.landscape(mdp, policy, [[[0, 1]]])
    for thetas in ([[[0.5, 0.6]]], [[[-0.5, 1.5]]], [0.5, 0.5], [[[np.nan, 1]]]):
        with pytest.raises(tabpg.PolicyError):
            tabpg.landscape(mdp, policy, thetas)
