import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tests import naive_exact as naive
from tests.naive import probabilities


def test_baxter_and_bartletts_three_states():
    P = np.array([[[0, 0.8, 0.2], [0, 0.2, 0.8]], [[0.8, 0, 0.2], [0.2, 0, 0.8]]])[[0, 1, 0]]
    mdp = tabpg.MDP(P, P[..., 2], average=True)
    phi = np.array([[12, 6], [6, 12], [5, 5]]) / 18
    features = np.einsum("ab,sk->sabk", np.eye(2), phi).reshape(3, 2, 4)
    solution = tabpg.solve(mdp, tabpg.Gibbs(features, [1, 1, -1, -1]))
    assert_allclose(solution.J, 0.294197472808, rtol=1e-10)
    assert_allclose(solution.rho, [0.297465003417, 0.408337523775, 0.294197472808], rtol=1e-10)
    assert_allclose(solution.gradient[2:], [0.0327258543378, 0.0352484694368], rtol=1e-10)
    assert_allclose(tabpg.optimal(mdp).J, 0.8)


def test_kakades_plateau():
    mdp = naive.certain({0: [(0, 1.0), (1, 0.0)], 1: [(1, 2.0), (0, 0.0)]}, average=True)
    features = np.einsum("sk,a->sak", np.eye(2), [1, 0])
    solution = tabpg.solve(mdp, tabpg.Gibbs(features, np.log([4, 1 / 9])))
    assert_allclose(solution.gradient, [0.202314049587, 0.0238016528926], rtol=1e-10)
    assert_allclose(solution.fisher, np.diag([0.130909090909, 0.0163636363636]), atol=1e-12)
    assert_allclose(solution.natural_gradient, [17 / 11, 16 / 11], rtol=1e-12)


def test_a_periodic_chain():
    solution = tabpg.solve(
        naive.certain({0: [(1, 3.0)], 1: [(2, 0.0)], 2: [(0, 0.0)]}, average=True)
    )
    assert_allclose([solution.J, *solution.rho], [1, 1 / 3, 1 / 3, 1 / 3])
    assert_allclose(solution.V, [1, -1, 0], atol=1e-14)


@pytest.mark.parametrize("objective", ["average", "multichain"])
@pytest.mark.parametrize("states", [6, 140])
def test_differential_values_come_from_the_deviation_matrix(objective, states):
    mdp, policy = naive.random_case(objective, "softmax", states=states)
    (P, R), pi = naive.dense_model(mdp), probabilities(mdp, policy, 0)
    chain, rewards = np.einsum("sa,saj->sj", pi, P), (pi * R).sum(axis=1)
    limit = naive.limit_matrix(chain)
    deviation = np.linalg.inv(np.eye(states) - chain[:, :-1] + limit) - limit
    solution = tabpg.solve(mdp, policy)
    assert_allclose(solution.V, deviation @ rewards, atol=1e-9)
    assert_allclose(solution.gain, limit @ rewards, atol=1e-10)
    assert_allclose(solution.rho, mdp.start @ limit, atol=1e-10)


def test_ended_episodes_rest_in_their_absorbing_state():
    moves = {0: [(1, 5.0), (2, 0.0)], 1: [(1, 0.0)], 2: [(2, 2.0)]}
    solution = tabpg.solve(naive.certain(moves, average=True))
    assert_allclose([solution.J, *solution.rho], [1, 0, 0.5, 0.5])
    assert_allclose(solution.gradient[0], [-0.5, 0.5])
    assert not solution.compatible_weights.any()
    corridor = tabpg.solve(naive.corridor(average=True))
    assert_allclose([corridor.J, *corridor.rho, corridor.V[0]], [0, 0, 0, 0, 1, -12])


@pytest.mark.parametrize("size", [60, 3000])
@pytest.mark.parametrize("towards", [0.9, 0.1])
def test_a_drifting_chain_whose_law_spans_more_than_a_float(size, towards):
    moves = {s: [(min(s + 1, size - 1), 0.0), (max(s - 1, 0), 0.0)] for s in range(size)}
    end = size - 1 if towards > 0.5 else 0
    moves[end] = [(target, 1.0) for target, _ in moves[end]]
    mdp = naive.certain(moves, average=True, observation=np.zeros(size))
    policy = tabpg.Direct([[towards, 1 - towards]])
    for result in (tabpg.solve(mdp, policy), tabpg.landscape(mdp, policy, policy.theta)):
        assert_allclose(result.J, 8 / 9, rtol=1e-12)
        assert_allclose(abs(result.gradient), 0.5 / 0.81, rtol=1e-10)


def test_an_action_that_would_change_the_class_has_no_gradient():
    mdp = naive.certain({0: [(0, 1.0), (1, 1.0)], 1: [(1, 2.0)]}, average=True)
    solution = tabpg.solve(mdp, tabpg.Direct([[1, 0], [1, 0]]))
    assert solution.J == 1 and np.isnan(solution.gradient[0]).all()
    with pytest.raises(tabpg.PolicyError, match="underflows"):
        tabpg.solve(mdp, tabpg.Softmax([[1000, 0], [0, 0]]))
