"""Policies evaluated side by side get the answers that each would get alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.arrays import frozen
from tabpg.exact import lanes
from tabpg.exact.compiled import problem
from tabpg.policies.tabular import bind
from tests import naive_exact as naive

# More than one call's worth of blocks, and a last block that is not full.
COUNT = lanes.BLOCKS * lanes.LANES + 70
SUITED = [
    case for case in naive.CASES if lanes.suits(problem(bind(*naive.random_case(*case))), COUNT)
]


def in_lanes(mdp, policy, thetas):
    flat = frozen(thetas).reshape(len(thetas), -1)
    J, gradient = np.empty(len(flat)), np.empty(flat.shape)
    lanes.evaluate_lanes(problem(bind(mdp, policy)), flat, J, gradient)
    return J, gradient.reshape(np.shape(thetas))


@pytest.mark.parametrize(("objective", "kind"), SUITED)
def test_lanes_agree_with_complex_steps(objective, kind):
    mdp, policy = naive.random_case(objective, kind, seed=3)
    thetas = policy.theta + np.random.default_rng(0).normal(0, 0.3, (COUNT, *policy.theta.shape))
    J, gradient = in_lanes(mdp, policy, thetas)
    for index in (0, 63, 64, 511, 512, COUNT - 1):
        point = policy.with_theta(thetas[index])
        assert_allclose(J[index], naive.objective(mdp, point), rtol=1e-11)
        assert_allclose(gradient[index], naive.gradient(mdp, point), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(("objective", "kind"), naive.CASES)
def test_a_long_stack_matches_solve_at_every_scale(objective, kind):
    mdp, policy = naive.random_case(objective, kind, seed=5)
    noise = np.random.default_rng(0).normal(size=(lanes.LANES + 1, *policy.theta.shape))
    thetas = (noise.T * np.geomspace(0.1, 20, len(noise))).T
    if kind == "direct":
        thetas = np.broadcast_to(policy.theta, noise.shape)
    result = tabpg.landscape(mdp, policy, thetas)
    for theta, J, gradient in list(zip(thetas, result.J, result.gradient, strict=True))[::4]:
        truth = tabpg.solve(mdp, policy.with_theta(theta))
        assert_allclose(J, truth.J, rtol=1e-10)
        assert_allclose(gradient, truth.gradient, atol=1e-9 * abs(truth.gradient).max())


def test_a_nearly_certain_policy_keeps_the_digits_of_its_gradient():
    mdp = naive.certain({0: [(None, 1.0), (None, 3.0)]})
    gaps = np.linspace(-200, 200, lanes.LANES)
    _, gradient = in_lanes(mdp, None, gaps[:, None, None] * [[0, 1]])
    slope = 0.5 / np.cosh(gaps / 2) ** 2
    assert_allclose(gradient[:, 0], slope[:, None] * [-1, 1], rtol=1e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Raised only when the JIT is off.
def test_long_or_endless_episodes_are_left_for_others_and_spoil_no_neighbour():
    thetas = np.zeros((lanes.LANES, 2))
    thetas[1:4, 0] = 12, 400, 800
    J, _ = in_lanes(naive.corridor(), None, thetas)
    assert_allclose(J, [-12, *[np.nan] * 3, *[-12] * (lanes.LANES - 4)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Raised only when the JIT is off.
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_that_overflow_are_refused(sign):
    mdp, thetas = naive.corridor(gamma=0.9), np.zeros((lanes.LANES, 2))
    thetas[7, 0] = sign * 1e300
    with pytest.raises(tabpg.PolicyError, match="overflow"):
        tabpg.landscape(mdp, tabpg.Gibbs(1e10 * mdp.features, [0, 0]), thetas)
