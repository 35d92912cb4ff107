import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

import tabpg
from tests import naive_exact as naive
from tests.naive import probabilities


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(naive.CASES), st.integers(0, 10**6), st.sampled_from([0.0, 0.3]))
def test_gradients_agree_with_complex_steps(case, seed, entropy):
    mdp, policy = naive.random_case(*case, seed)
    solution = tabpg.solve(mdp, policy, entropy=entropy)
    assert_allclose(solution.J, naive.objective(mdp, policy, entropy=entropy), atol=1e-11)
    assert_allclose(solution.gradient, naive.gradient(mdp, policy, entropy), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("objective", naive.OBJECTIVES)
def test_large_models_agree_with_complex_steps(objective):
    mdp, policy = naive.random_case(objective, "gibbs", states=150)
    solution = tabpg.solve(mdp, policy, entropy=0.1)
    assert_allclose(solution.gradient, naive.gradient(mdp, policy, 0.1), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("objective", naive.OBJECTIVES)
@pytest.mark.parametrize("entropy", [0.0, 0.2])
def test_values_visits_and_advantages_fit_together(objective, entropy):
    mdp, policy = naive.random_case(objective, "softmax")
    solution, pi = tabpg.solve(mdp, policy, entropy), probabilities(mdp, policy, 0)
    surprise = -entropy * np.log(np.where(pi > 0, pi, 1))
    assert_allclose((pi * (solution.Q + surprise)).sum(axis=-1), solution.V, atol=1e-11)
    assert_allclose((pi * solution.advantage).sum(axis=-1), 0, atol=1e-11)
    assert_allclose(solution.rho @ (pi * (mdp.expected_reward + surprise)).sum(axis=1), solution.J)
    assert not solution.Q[..., 1, 2].any() and not solution.advantage[..., 1, 2].any()


def test_the_short_corridor():
    solution = tabpg.solve(naive.corridor())
    assert_allclose([solution.J, *solution.gradient], [-12, 2, -2])
    assert_allclose(solution.V, [-12, -10, -6, 0])
    assert_allclose(solution.rho, [6, 4, 2, 0])
    assert_allclose(solution.normalised_rho, [1 / 2, 1 / 3, 1 / 6, 0])


@pytest.mark.parametrize("theta", [-300, -60, -30, 30, 60, 300])
def test_a_nearly_certain_policy_keeps_every_digit(theta):
    mdp = naive.corridor()
    p, q = 1 / (1 + np.exp(-theta)), 1 / (1 + np.exp(theta))
    solution = tabpg.solve(mdp, tabpg.Gibbs(mdp.features, [theta, 0]))
    assert_allclose(solution.J, -4 / p - 2 / q, rtol=1e-12)
    assert_allclose(solution.gradient, np.array([1, -1]) * (4 * q / p - 2 * p / q), rtol=1e-12)


@pytest.mark.parametrize("theta", [-1000, -720, 720, 1000])
@pytest.mark.parametrize("options", [{}, {"average": True}])
def test_a_policy_beyond_floats_is_right_or_refused(theta, options):
    mdp = naive.corridor(**options)
    try:
        solution = tabpg.solve(mdp, tabpg.Gibbs(mdp.features, [theta, 0]))
    except tabpg.TabpgError as error:
        assert "\n" not in str(error)
    else:
        assert mdp.average and abs(solution.J) < 1e-12


def test_an_underflow_does_not_pass_for_a_policy_that_rests():
    mdp = naive.certain({0: [(0, 0.0), (None, 1.0)]})
    assert_allclose(tabpg.solve(mdp, tabpg.Softmax([[600, 0]])).J, 1)
    with pytest.raises(tabpg.NeverEndsError, match="underflow"):
        tabpg.solve(mdp, tabpg.Softmax([[1000, 0]]))


@pytest.mark.parametrize(
    ("length", "value", "norm"),
    [(5, 0.00298566878981, 0.0351634860087), (50, 1.17105992079e-28, 5.03375193112e-27)],
)
@pytest.mark.parametrize("padding", [0, 300])
def test_the_vanishing_gradient_chain(length, value, norm, padding):
    """Agarwal, Kakade, Lee and Mahajan's chain, shuffled among states that mix at random."""
    rng, end = np.random.default_rng(0), length + 1
    name = rng.permutation(end + 1 + padding)
    moves = {0: [(1, 0.0)], end: [(end, 1.0)]}
    moves |= {s: [(s + 1, 0.0), (s - 1, 0.0)] for s in range(1, end)}
    for s in range(end + 1, len(name)):
        moves[s] = [(target, 1.0) for target in rng.integers(len(name), size=2)]
    renamed = {name[s]: [(name[t], r) for t, r in actions] for s, actions in moves.items()}
    mdp = naive.certain(renamed, gamma=length / end, start=name[0])
    table = np.where(mdp.available.all(axis=1, keepdims=True), [0.2, 0.8], [1.0, 0.0])
    solution = tabpg.solve(mdp, tabpg.Direct(table))
    assert_allclose(solution.J, value, rtol=1e-9)
    assert_allclose(np.linalg.norm(solution.gradient @ [1, -1]), norm, rtol=1e-9)


@pytest.mark.parametrize("gamma", [0.999999, 1 - 1e-13])
@pytest.mark.parametrize("states", [6, 150])
def test_the_gradient_tends_to_that_of_the_gain(gamma, states):
    """V is about 1/(1 − γ), which must not swamp advantages of about 1."""
    mdp, policy = naive.random_case("average", "softmax", states=states)
    limit, near = tabpg.solve(mdp, policy), tabpg.solve(mdp.replace(gamma=gamma), policy)
    assert_allclose(near.normalised_J, limit.J, atol=20 * (1 - gamma))
    assert_allclose((1 - gamma) * near.gradient, limit.gradient, atol=20 * (1 - gamma) + 1e-11)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("rare", [1e-9, 1e-18, 1e-40])
def test_two_groups_of_states_that_are_rarely_left(average, rare):
    """Within a group the gradient is that of its own gain, however far apart their values are."""
    rows, rng = [], np.random.default_rng(0)
    rewards, theta = rng.normal([[0], [0], [5], [5]], size=(4, 2)), rng.normal(size=(4, 2))
    for s, a in np.ndindex(4, 2):
        rows += [(s, a, s // 2 * 2 + a, 1.0, rewards[s, a], False)]
        rows += [(s, a, (s + 2) % 4, rare, 0.0, not average)]
    mdp = tabpg.MDP.from_outcomes(rows, gamma=1, average=average)
    if rare < 1e-30:
        with pytest.raises(tabpg.ConvergenceError, match="rounding swamps"):
            tabpg.landscape(mdp, None, theta)
        return
    apart = tabpg.MDP.from_outcomes(rows[::2], average=True)
    expected = naive.gradient(apart, tabpg.Softmax(theta)) / (1 if average else rare)
    for result in (tabpg.solve(mdp, tabpg.Softmax(theta)), tabpg.landscape(mdp, None, theta)):
        assert_allclose(result.gradient, expected, rtol=100 * rare + 1e-11)


def test_a_long_cycle_from_one_state():
    size, gamma = 20_000, 0.999999
    moves = {s: [((s + 1) % size, float(s == size - 1))] for s in range(size)}
    solution = tabpg.solve(naive.certain(moves, gamma=gamma))
    rho = gamma ** np.arange(size) / -np.expm1(size * np.log(gamma))
    assert_allclose(solution.rho, rho, rtol=1e-10)
    assert_allclose(solution.J, rho[-1], rtol=1e-10)


def test_endless_states_that_the_start_cannot_reach():
    moves = {0: [(None, 1.0), (None, 3.0)], 1: [(1, 1.0), (2, 1.0)], 2: [(1, 0.0)]}
    solution = tabpg.solve(naive.certain(moves))
    assert_allclose([solution.J, *solution.gradient.ravel()], [2, -0.5, 0.5, 0, 0, 0, 0])
    assert_allclose(solution.V, [2, np.nan, np.nan])
    assert np.isfinite(solution.hessian).all() and "nan in 2 states" in repr(solution)
    with pytest.raises(tabpg.NeverEndsError, match="from state 1"):
        tabpg.solve(naive.certain(moves, start=1))


def test_a_cycle_that_pays_nothing_has_a_value_but_no_finite_visits():
    mdp = naive.certain({0: [(1, 2.0), (None, 1.0)], 1: [(2, 0.0)], 2: [(1, 0.0)]})
    solution = tabpg.solve(mdp)
    assert_allclose([solution.J, *solution.gradient[0]], [1.5, 0.25, -0.25])
    assert_allclose(solution.rho, [1, np.inf, np.inf])
    for name in ("fisher", "normalised_rho"):
        with pytest.raises(tabpg.NeverEndsError):
            getattr(solution, name)
    with pytest.raises(tabpg.NeverEndsError):
        tabpg.solve(naive.certain({0: [(1, 1.0)], 1: [(0, -1.0)]}))


def test_no_gradient_is_claimed_where_j_jumps():
    mdp = naive.certain({0: [(0, 0.0), (None, 1.0)]})
    solution = tabpg.solve(mdp, tabpg.Direct([[1, 0]]))
    assert solution.J == 0 and np.isnan(solution.gradient).all() and solution.notes


def test_marginals_are_the_chances_of_each_step():
    solution = tabpg.solve(naive.corridor(horizon=4, gamma=0.5))
    eighths = np.array([[8, 0, 0, 0], [4, 4, 0, 0], [4, 2, 2, 0], [3, 3, 1, 0]])
    assert_allclose(solution.marginals(), eighths / 8)
    assert_allclose(solution.rho, 0.5 ** np.arange(4) @ eighths / 8)
    assert_allclose(tabpg.solve(naive.corridor()).marginals(4), eighths / 8)
    with pytest.raises(tabpg.TabpgError, match="no horizon"):
        tabpg.solve(naive.corridor()).marginals()
    with pytest.raises(tabpg.TabpgError, match="exceed the horizon"):
        solution.marginals(5)


def test_a_long_horizon_stores_v_alone():
    mdp = tabpg.garnet(50, actions=20, branching=2, gamma=0.99, horizon=5000)
    endless = tabpg.solve(mdp.replace(horizon=None))
    tabpg.solve(mdp.replace(horizon=2))
    tracemalloc.start()
    solution = tabpg.solve(mdp)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * solution.V.nbytes
    assert_allclose(solution.gradient, endless.gradient, atol=1e-11)


@pytest.mark.parametrize("function", [tabpg.solve, tabpg.optimal])
@pytest.mark.parametrize("horizon", [10**9, 10**15])
def test_a_horizon_too_long_is_refused(function, horizon):
    with pytest.raises(tabpg.TooLargeError, match="horizon"):
        function(naive.corridor(horizon=horizon))


def test_results_are_read_only_and_survive_pickling():
    solution = tabpg.solve(naive.corridor())
    for name in ("V", "Q", "advantage", "rho", "gradient", "fisher", "hessian", "natural_gradient"):
        assert not getattr(solution, name).flags.writeable
    with pytest.raises(AttributeError):
        solution.J = 0
    assert solution.to_dict()["gradient"] == pytest.approx([2, -2])
    large = tabpg.solve(tabpg.garnet(200))
    assert_allclose(pickle.loads(pickle.dumps(large)).Q, large.Q)


def test_printing_names_the_objective_and_the_states():
    text = repr(tabpg.solve(naive.corridor(state_names=["a", "b", "c", "goal"])))
    assert "gamma = 1): J = -12" in text and "a = -12, b = -10" in text
    leaning = tabpg.Softmax(np.log([[1.0, 3.0], [1.0, 1.0]]))
    two = tabpg.garnet(2, 2, 2, state_names=["a", "b"], action_names=["stay", "go"])
    assert "pi in a: stay = 0.25, go = 0.75" in repr(tabpg.solve(two, leaning))
    assert "pi in" not in text
    assert "12 largest of 400" in repr(tabpg.solve(tabpg.garnet(100)))


def test_bad_arguments_are_named():
    for function in (tabpg.solve, tabpg.optimal):
        with pytest.raises(tabpg.ModelError, match=r"Cannot load a ndarray.*tabpg\.MDP"):
            function(np.eye(2))
    for entropy in (-1, np.nan, [1, 2], "much"):
        with pytest.raises(tabpg.TabpgError, match="entropy"):
            tabpg.solve(naive.corridor(), entropy=entropy)
    assert (
        pytest.approx(-12 + 6 * np.log(2))
        == tabpg.solve(naive.corridor(), entropy=Fraction(1, 2)).J
    )
    with pytest.raises(tabpg.PolicyError, match="probability of 0"):
        tabpg.solve(naive.corridor(gamma=0.9), tabpg.Direct(np.tile([1, 0], (4, 1))), entropy=1)


def test_linear_quadratic_models_take_the_same_functions():
    lq = tabpg.LQ([[0.7]], [[1.0]], [[1.0]], [[1.0]], gamma=0.95, start=[[1.0]])
    policy = tabpg.Gaussian([[0.2]], 0.5)
    assert_allclose(tabpg.solve(lq, policy).J, -12.8426229508)
    assert_allclose(tabpg.landscape(lq, policy, [policy.theta]).J, [-12.8426229508])
    assert tabpg.optimal(lq).J > -12.8
