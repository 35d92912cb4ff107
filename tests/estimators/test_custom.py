import functools
import itertools
import traceback

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.estimators.base import NotExactError
from tests import naive, naive_custom as user, naive_groups

RUNS = [tabpg.moments, functools.partial(tabpg.sample, n=500)]


def assert_same(mdp, policy, custom, built_in, atol=1e-11):
    ours, theirs = tabpg.moments(mdp, policy, custom), tabpg.moments(mdp, policy, built_in)
    assert theirs.total_variance > 1e-4
    assert_allclose(ours.mean, theirs.mean, atol=atol)
    assert_allclose(ours.variance, theirs.variance, atol=atol)
    assert_allclose(ours.covariance, theirs.covariance, atol=atol)
    assert ours.biased == theirs.biased


@pytest.mark.parametrize("kind", naive_groups.POLICIES)
@pytest.mark.parametrize("noise", [False, True])
def test_returns_to_go_are_reinforce(kind, noise):
    mdp = naive.tiny_model(2, noise=noise, aliased=kind == "softmax")
    assert_same(mdp, naive_groups.policy(kind, mdp), user.returns, "reinforce")


@pytest.mark.parametrize(
    "custom",
    [
        tabpg.Custom(user.returns, layout="packed"),
        tabpg.Custom(user.flat_returns, layout="flat"),
        tabpg.Custom(user.flat_returns, layout="episode"),
        tabpg.Custom(user.returns, batch=1),
        tabpg.Custom(lambda batch: (user.returns(batch), batch.values)),
        tabpg.Custom(lambda b: b.gamma**b.t * user.returns(b), discount_states=False),
        tabpg.Custom(lambda batch: batch.advantages, time_major=True, critic=0, lam=1),
    ],
    ids=str,
)
def test_every_way_to_write_reinforce_agrees(custom):
    assert_same(naive.tiny_model(2), None, custom, "reinforce")


def test_the_critic_and_the_cut_are_those_of_gae():
    mdp, options = naive.tiny_model(2, horizon=None), {"lam": 0.6, "max_steps": 3}
    for critic in None, [1.0, -2.0, 0.5]:
        custom = tabpg.Custom(user.advantages, critic=critic, **options)
        assert_same(mdp, None, custom, tabpg.GAE(critic=critic, **options))


def test_single_precision_is_taken_for_neither_coupling_nor_bias():
    def by_matrix(batch):
        t = np.arange(batch.rewards.shape[1])
        return np.float32(batch.rewards) @ np.float32(np.tril(batch.gamma ** (t[:, None] - t)))

    assert_same(naive.tiny_model(2, noise=True), None, by_matrix, "reinforce", atol=1e-5)


def test_a_tiny_bias_in_double_precision_is_reported():
    assert tabpg.moments(tabpg.token_tree(), None, lambda b: user.returns(b) * (1 + 1e-8)).biased


def test_an_endless_episode_is_cut_where_the_discount_is_negligible():
    mdp = tabpg.MDP.from_outcomes([(0, 0, 0, 1, 1.0), (0, 1, 1, 1, 3.0)], gamma=0.5, start=0)
    policy = tabpg.Softmax([[4.0, 0.0], [0.0, 0.0]])
    assert_same(mdp, policy, user.returns, "reinforce", atol=1e-7)
    assert "cut at 34 steps" in tabpg.moments(mdp, policy, user.returns).notes[-1]


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (user.centred, "dr-grpo:group=3"),
        (user.centred_by_group, "dr-grpo:group=3"),
        (user.standardised, "grpo:group=3"),
    ],
)
def test_a_group_function_is_the_built_in(function, spec):
    mdp = naive.tiny_model(1, horizon=2)
    custom = tabpg.Custom(function, group=3, discount_states=False)
    assert_same(mdp, naive_groups.policy("softmax", mdp), custom, spec)


def test_several_groups_in_a_batch_divide_the_variance():
    mdp = tabpg.token_tree(max_length=2)
    one = tabpg.moments(mdp, None, "dr-grpo:group=2")
    two = tabpg.moments(mdp, None, tabpg.Custom(user.centred_by_group, group=2, batch=4))
    assert_allclose(two.mean, one.mean, atol=1e-13)
    assert_allclose(two.covariance, one.covariance / 2, atol=1e-13)


@pytest.mark.parametrize("size", [2, 3])
def test_subtracting_the_batch_mean_shrinks_the_gradient(size):
    mdp = tabpg.token_tree(max_length=2)
    exact = tabpg.moments(mdp, None, tabpg.Custom(user.centred, batch=size))
    assert exact.biased
    assert_allclose(exact.mean, (1 - 1 / size) * tabpg.solve(mdp).gradient, atol=1e-13)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "custom",
    [
        user.centred,
        user.standardised,
        user.over_width,
        lambda batch: user.returns(batch) / len(batch.lengths),
        lambda batch: user.returns(batch) / batch.mask.sum(),
        lambda batch: user.returns(batch) - np.roll(batch.rewards[:, :1], 1, axis=0),
        tabpg.Custom(user.leaky_flat_returns, layout="flat"),
    ],
)
def test_coupling_is_noticed_and_the_size_asked_for(run, custom):
    with pytest.raises(tabpg.EstimatorError, match=r"rest of the batch.*batch=N"):
        run(naive.tiny_model(2), None, custom)


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("run", RUNS)
def test_a_function_with_memory_is_refused(run, batch):
    calls = itertools.count()
    drifting = tabpg.Custom(lambda b: user.returns(b) - next(calls), batch=batch)
    with pytest.raises(tabpg.EstimatorError, match="called again"):
        run(tabpg.token_tree(), None, drifting)


def test_a_function_of_the_order_has_no_exact_moments():
    def against_the_first(batch):
        return user.returns(batch) - user.returns(batch)[0, 0]

    with pytest.raises(NotExactError, match="order"):
        tabpg.moments(tabpg.token_tree(), None, tabpg.Custom(against_the_first, batch=2))


@pytest.mark.parametrize(
    "bend", [np.tanh, np.square, np.sign, lambda x: x**3, lambda x: np.clip(x, -6, 8)]
)
def test_a_nonlinear_function_is_exact_only_without_noise(bend):
    def bent(batch):
        return bend(user.returns(batch))

    with pytest.raises(NotExactError, match="not linear"):
        tabpg.moments(naive.tiny_model(2, noise=True, horizon=2), None, bent)
    mdp = naive.tiny_model(2, horizon=1)
    policy = naive_groups.policy("softmax", mdp)
    scores = naive.scores(mdp, policy, 0)
    expected = sum(
        chance * bend(step.reward) * scores[step.state, step.action]
        for chance, (step,) in naive.episodes(mdp, policy, 1)
    )
    assert_allclose(tabpg.moments(mdp, policy, bent).mean.ravel(), expected, atol=1e-13)


def test_what_cannot_be_enumerated_says_so():
    for mdp, custom in [
        (tabpg.garnet(10, horizon=10), user.returns),
        (naive.tiny_model(), tabpg.Custom(user.centred, batch=64)),
        (naive.tiny_model(), tabpg.Custom(user.centred, group=4)),
    ]:
        with pytest.raises(NotExactError, match=r"sample\(\)"):
            tabpg.moments(mdp, None, custom)


@pytest.mark.parametrize("group", [None, 2])
@pytest.mark.parametrize("run", RUNS)
class TestFaults:
    def error(self, run, function, group, words):
        with pytest.raises(tabpg.EstimatorError, match=words) as caught:
            run(tabpg.token_tree(), None, tabpg.Custom(function, group=group))
        return caught.value

    def test_an_exception_keeps_its_traceback(self, run, group):
        def broken(batch):
            return {}["returns"]

        error = self.error(run, broken, group, "broken raised KeyError")
        assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "broken"

    @pytest.mark.parametrize("layout", ["padded", "flat"])
    def test_an_edit_in_place_is_harmless(self, run, group, layout):
        def editing(batch):
            batch.rewards[:] *= 2
            batch.values[:], batch.t[:], batch.mask[:], batch.states[:] = 9, 0, False, 0
            return batch.rewards

        edited, plain = (
            run(tabpg.token_tree(), None, tabpg.Custom(function, group=group, layout=layout))
            for function in (editing, lambda batch: 2 * batch.rewards)
        )
        assert plain.mean.any()
        assert_allclose(edited.mean, plain.mean, atol=1e-15)

    def test_a_bad_output_is_described(self, run, group):
        self.error(run, lambda batch: batch.rewards * np.nan, group, "nan at step 0")
        self.error(run, lambda batch: batch.rewards.sum(1), group, "Nothing is broadcast")
        self.error(run, lambda batch: None, group, "returned None")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layout": "paded"}, "Did you mean 'padded'"),
        ({"backend": "tensorflow"}, "backend is 'tensorflow'"),
        ({"group": 3, "batch": 8}, "multiple of the group"),
        ({"layout": "episode", "group": 2}, "one episode"),
        ({"batch": 0}, "at least 1"),
        ({"lam": 2}, "from 0 to 1"),
        ({"critic": "true"}, "critic"),
        ({"discount_states": "no"}, "true or false"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(tabpg.EstimatorError, match=words):
        tabpg.Custom(user.returns, **options)


def test_the_spec_shows_the_name():
    assert tabpg.Custom(user.returns).spec == "custom:returns"
    assert tabpg.Custom(functools.partial(user.centred), batch=4).spec == "custom:centred,batch=4"


UNDISCOUNTED = [
    tabpg.Custom(user.returns, discount_states=False),
    "reinforce:discount_states=false",
]


@pytest.mark.parametrize("estimator", UNDISCOUNTED, ids=str)
def test_without_gamma_to_the_t_the_update_is_no_gradient(estimator):
    """After Nota and Thomas (2020)."""
    rows = [(0, 0, 1, 1, 0), (0, 1, 2, 1, 0), (1, 0, 2, 1, 1), (1, 1, 2, 1, 0)]
    mdp = tabpg.MDP.from_outcomes(rows, gamma=0.5, start=0)
    features = np.zeros((3, 2, 2))
    features[[0, 1], 0, [0, 1]] = 1

    def exact(*theta):
        return tabpg.moments(mdp, tabpg.Gibbs(features, theta), estimator)

    assert_allclose(exact(0, 0).target, [0.0625, 0.0625])
    assert_allclose(exact(0, 0).mean, [0.0625, 0.125])
    assert_allclose(exact(1, -0.5).target, [0.0371145003848, 0.0859007399074], rtol=1e-10)
    assert_allclose(exact(1, -0.5).mean, [0.0371145003848, 0.171801479815], rtol=1e-10)
    crossed = exact(0, 1e-5).mean[0] - 0.0625, exact(1e-5, 0).mean[1] - 0.125
    assert_allclose(np.array(crossed) / 1e-5, [0.03125, 0.0625], rtol=1e-6)


@pytest.mark.parametrize("estimator", UNDISCOUNTED, ids=str)
@pytest.mark.parametrize(
    ("gamma", "true", "update"),
    [(0, 0.25, -0.25), (0.005, 0.248125, -0.125), (0.5, 6.25, 12.25), (1, 24.75, 24.75)],
)
def test_without_gamma_to_the_t_the_update_can_seek_the_worst(estimator, gamma, true, update):
    rows = [(0, 0, 1, 1, 1), (0, 1, 1, 1, 0), (1, 0, 2, 1, 0), (1, 1, 3, 1, 2)]
    rows += [(2, 0, 3, 1, 100), (2, 1, 3, 1, 100)]
    mdp = tabpg.MDP.from_outcomes(rows, gamma=gamma, start=0)
    exact = tabpg.moments(mdp, tabpg.Gibbs(np.tile([[1.0], [0.0]], (4, 1, 1)), [0]), estimator)
    assert_allclose([exact.target[0], exact.mean[0]], [true, update], rtol=1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_framework_gets_its_own_arrays(backend):
    import jax
    import torch

    def td_errors(batch):
        assert isinstance(batch.rewards, torch.Tensor if backend == "torch" else jax.Array)
        return batch.rewards + batch.gamma * ~batch.terminated * batch.next_values - batch.values

    mdp, custom = naive.tiny_model(2), tabpg.Custom(td_errors, backend=backend)
    assert_same(mdp, None, custom, "actor-critic", atol=1e-5)
    ours, theirs = (tabpg.sample(mdp, None, each, n=5000) for each in (custom, "actor-critic"))
    assert_allclose(ours.mean, theirs.mean, atol=1e-5)


@pytest.mark.peers
def test_pytorch_code_that_needs_single_precision_gets_it():
    import torch

    def by_matrix(batch):
        t = torch.arange(batch.rewards.shape[1])
        return batch.rewards @ torch.tril(batch.gamma ** (t[:, None] - t))

    custom = tabpg.Custom(by_matrix, backend="torch")
    assert_same(naive.tiny_model(2), None, custom, "reinforce", atol=1e-5)
