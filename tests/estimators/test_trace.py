"""A user's recursion has the moments that enumeration gives, and the sampler agrees with them."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.sampling.jobs import likelihood_ratio
from tabpg.sampling.stages import tables
from tests import naive, naive_trace
from tests.naive_moments import split_by_conditioning


def assert_close(found, expected, tolerance=1e-10):
    assert_allclose(found, expected, rtol=0, atol=tolerance * max(abs(expected).max(), 1e-3))


def gae(step):
    return {"term": step.td_error, "decay": step.gamma * 0.7}


@pytest.mark.parametrize("seed", range(80))
def test_mean_and_covariance_match_enumeration(seed):
    mdp, policy, function, options = naive_trace.random_case(seed, size=1.5)
    found = tabpg.moments(mdp, policy, tabpg.Trace(function, **options))
    mean, covariance = naive_trace.moments(mdp, policy, function, **options)
    assert_close(found.mean.ravel(), mean)
    assert_close(found.variance.ravel(), covariance.diagonal())
    assert_close(found.covariance, covariance)


@pytest.mark.parametrize("seed", range(100, 125))
def test_sources_match_conditioning_on_each_draw(seed):
    mdp, policy, function, options = naive_trace.random_case(seed)
    estimator = tabpg.Trace(function, **options)
    found = tabpg.moments(mdp, policy, estimator).sources
    chances, rows = naive_trace.estimates(mdp, policy, function, **options)
    expected = split_by_conditioning(mdp, policy, estimator, chances, rows)
    assert_close(np.reshape([found.start, found.actions, found.transitions], (3, -1)), expected)


@pytest.mark.parametrize("seed", range(200, 230))
def test_no_cut_is_the_limit_of_a_late_cut(seed):
    mdp, policy, function, options = naive_trace.random_case(seed, horizons=[None], size=0.95)
    found, expected = (
        tabpg.moments(mdp, policy, tabpg.Trace(function, **options | {"max_steps": steps}))
        for steps in (None, 600)
    )
    assert_close(found.mean, expected.mean)
    assert_close(found.covariance, expected.covariance)
    assert_close(found.variance, expected.variance)


@pytest.mark.parametrize("seed", range(300, 324))
@pytest.mark.parametrize("tabulated", [True, False])
def test_the_sampler_has_the_exact_mean_and_variance(seed, tabulated, monkeypatch):
    mdp, policy, function, options = naive_trace.random_case(seed, size=0.7)
    if not mdp.horizon:
        options["max_steps"] = None
    if not tabulated:
        monkeypatch.setattr(likelihood_ratio, "make_weigher", tables.Weigher)
    estimator, n = tabpg.Trace(function, **options), 40_000
    exact, found = tabpg.moments(mdp, policy, estimator), tabpg.sample(mdp, policy, estimator, n)
    assert (abs(found.mean - exact.mean) <= 5 * np.sqrt(exact.variance / n) + 1e-12).all()
    assert found.variance.sum() == pytest.approx(exact.total_variance, rel=0.1, abs=1e-20)


@pytest.mark.parametrize("horizon", [None, 30])
def test_a_trace_that_is_gae_draws_the_same_estimates(horizon):
    mdp, critic = tabpg.garnet(6, gamma=0.9, horizon=horizon), np.arange(6.0)
    pair = tabpg.Trace(gae, critic=critic), tabpg.GAE(lam=0.7, critic=critic)
    own, built_in = (tabpg.sample(mdp, None, each, 500) for each in pair)
    assert np.array_equal(own.mean, built_in.mean)
    own, built_in = (tabpg.moments(mdp, None, each) for each in pair)
    assert np.array_equal(own.variance, built_in.variance)


def test_a_trace_that_is_gae_serves_a_linear_quadratic_model():
    lq = tabpg.load("lq-scalar")
    own, built_in = (
        tabpg.moments(lq, None, each).mean
        for each in (tabpg.Trace(gae, critic=0), tabpg.GAE(lam=0.7, critic=0))
    )
    assert_allclose(own, built_in)
    for other in (
        lambda step: {"term": np.sign(step.td_error), "decay": 0},
        lambda step: {"term": step.reward, "decay": step.probability},
        lambda step: {"term": step.reward, "decay": 0.5, "first_decay": 0.2},
    ):
        with pytest.raises(tabpg.EstimatorError, match="tabular model"):
            tabpg.sample(lq, None, tabpg.Trace(other), 10)


def test_a_control_variate_for_each_action_keeps_the_mean_and_lowers_the_variance():
    def controlled(step):
        return {
            "term": step.reward,
            "decay": step.gamma,
            "first_term": step.reward - step.q,
            "all_actions": step.q,
        }

    mdp = tabpg.load("frozen-lake")
    found = tabpg.moments(mdp, None, tabpg.Trace(controlled))
    assert found.biased is False
    assert found.total_variance < tabpg.moments(mdp, None, "reinforce").total_variance


def continuing(**options):
    rows = [
        (0, 0, 0, 0.5, 1.0),
        (0, 0, 0, 0.5, 0.0, True),
        (0, 1, 0, 0.5, 3.0),
        (0, 1, 0, 0.5, 1, True),
    ]
    return tabpg.MDP.from_outcomes(rows, **options)


def test_a_decay_above_one_has_a_mean_and_a_variance_as_far_as_they_exist():
    def with_decay(decay):
        return tabpg.Trace(lambda step: {"term": step.reward, "decay": decay})

    mdp = continuing(gamma=0.5)  # Half of the episodes end at each step.
    assert np.isfinite(tabpg.moments(mdp, None, with_decay(1.4)).variance).all()
    heavy = tabpg.moments(mdp, None, with_decay(-1.5))
    assert np.isfinite(heavy.mean).all() and np.isinf(heavy.variance).all()
    assert "infinite" in str(heavy)
    for verb in (tabpg.moments, tabpg.sample):
        with pytest.raises(tabpg.EstimatorError, match=r"diverges.*decay"):
            verb(mdp, None, with_decay(2.0))


def test_a_recursion_that_overflows_under_a_horizon_says_so():
    growing = tabpg.Trace(lambda step: {"term": step.reward, "decay": 1e3})
    for verb in (tabpg.moments, tabpg.sample):
        with pytest.raises(tabpg.EstimatorError, match="overflow"):
            verb(tabpg.garnet(3, horizon=300), None, growing)


def test_a_clipped_noisy_reward_is_sampled_and_has_no_exact_moments():
    mdp = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, -50]], horizon=1, noise=1.0)
    clipped = tabpg.Trace(lambda step: {"term": np.maximum(step.reward, 0), "decay": 0})
    with pytest.raises(tabpg.NotExactError, match="affine"):
        tabpg.moments(mdp, None, clipped)
    found = tabpg.sample(mdp, None, clipped, 100_000)
    half_normal = 1 / np.sqrt(2 * np.pi)
    assert abs(found.mean[0, 0] - half_normal / 4) < 4 * found.stderr[0, 0]


def test_transitions_that_cannot_happen_may_have_any_coefficient():
    mdp, policy = naive.tiny_model(), tabpg.Softmax([[0, -800], [0, 0], [1, 0]])
    surprise = tabpg.Trace(lambda step: {"term": -np.log(step.probability), "decay": 0})
    assert np.isfinite(tabpg.moments(mdp, policy, surprise).variance).all()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda step: step.reward, "Return a dictionary"),
        (lambda step: {"term": step.reward}, "no 'decay'"),
        (lambda step: {"term": 1, "decay": 0, "discont": 1}, "Did you mean 'discount'"),
        (lambda step: {"term": step.reward[:, None], "decay": 0}, "an entry per transition"),
        (lambda step: {"term": np.ones((3, 2)), "decay": 0}, "step.state and step.action"),
        (lambda step: {"term": 1, "decay": 0, "all_actions": np.ones((2, 3))}, r"must be \(3, 2\)"),
        (lambda step: {"term": np.sqrt(-step.probability), "decay": 0}, "is nan in state"),
        (lambda step: {"term": "big", "decay": 0}, "real numbers"),
        (lambda step: {"term": step.rewards, "decay": 0}, "Did you mean 'reward'"),
        (lambda step: {"term": 1 if step.terminated else 0, "decay": 0}, "raised ValueError"),
        (lambda step: {"term": np.random.default_rng().random(), "decay": 0}, "random"),
        (lambda step: {"term": step.reward - step.reward.mean(), "decay": 0}, "on the others"),
        (lambda step: {"term": np.cumsum(step.reward), "decay": 0}, "on the others"),
    ],
)
@pytest.mark.parametrize("verb", [tabpg.moments, tabpg.sample])
def test_a_bad_function_gets_one_clear_error(function, words, verb):
    with pytest.raises(tabpg.EstimatorError, match=words):
        verb(naive.tiny_model(), None, tabpg.Trace(function))


def test_a_function_may_edit_its_step():
    def editing(step):
        doubled = step.reward
        doubled *= 2
        return {"term": step.reward, "decay": step.gamma}

    mdp = naive.tiny_model(noise=True)
    expected = 4 * tabpg.moments(mdp, None, "reinforce").variance
    assert_close(tabpg.moments(mdp, None, tabpg.Trace(editing)).variance, expected)
    assert_close(tabpg.moments(mdp, None, tabpg.Trace(editing)).mean, 2 * tabpg.solve(mdp).gradient)


def test_the_sampler_goes_on_for_a_first_decay_that_outlasts_the_others():
    switch = tabpg.MDP([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [0, 1], gamma=0.5, start=0)
    ahead = tabpg.Trace(lambda s: {"term": s.reward, "decay": 0, "first_decay": 1, "discount": 0})
    found = tabpg.sample(switch, None, ahead, 20_000)
    assert abs(found.mean[0, 1] - 0.25) < 4 * found.stderr[0, 1]


NOISY = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], gamma=0.9, noise=[[0, 2.0]])


def test_a_narrow_window_on_a_noisy_reward_is_not_taken_for_a_line():
    window = tabpg.Trace(lambda s: {"term": 1.0 * (abs(s.reward - 1.4) < 0.01), "decay": 0})
    with pytest.raises(tabpg.NotExactError):
        tabpg.moments(NOISY, None, window)
    assert tabpg.sample(NOISY, None, window, 1000).mean[0, 1] > 0


def test_the_usual_ways_of_writing_a_line_are_exact_under_noise():
    def roundabout(step):
        term = np.zeros_like(step.reward) + np.where(step.terminated, 0, step.reward.copy())
        term *= 2
        return {"term": term / 2, "decay": np.full(len(step.reward), step.gamma)}

    found = tabpg.moments(NOISY, None, tabpg.Trace(roundabout))
    assert_close(found.variance, tabpg.moments(NOISY, None, "reinforce").variance)


@pytest.mark.parametrize("verb", [tabpg.sample, tabpg.train])
def test_noise_that_could_not_be_followed_is_refused(verb):
    squared = tabpg.Trace(lambda s: {"term": 0, "decay": 0, "all_actions": s.reward**2})
    with pytest.raises(tabpg.EstimatorError, match="noisy reward"):
        verb(NOISY, None, squared)
    lasting = tabpg.Trace(lambda s: {"term": 1, "decay": 0, "discount": 2.0 * (abs(s.reward) > 3)})
    with pytest.raises(tabpg.NeverEndsError, match="max_steps"):
        verb(NOISY, None, lasting)


def test_training_stops_if_the_discount_outgrows_the_cut():
    def growing(step):
        discount = np.where(abs(step.probability - 0.5) > 0.1, 0.99, 0.01)
        return {"term": step.reward, "decay": 0, "discount": discount}

    mdp = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], gamma=0.5)
    with pytest.raises(tabpg.EstimatorError, match="no longer fades"):
        tabpg.train(mdp, None, tabpg.Trace(growing), updates=2, rate=4, batch=100, seeds=1)


def test_a_subclass_is_checked_and_served_as_a_trace_is():
    class Everything(tabpg.LikelihoodRatio):
        name = "everything"

        def recursion(self, step):
            return {"term": 0, "decay": 0, "all_actions": step.q}

    class Misspelt(Everything):
        def recursion(self, step):
            return {"term": step.reward, "decay": 0, "discout": 1}

    mdp = naive.tiny_model()
    own, built_in = (tabpg.sample(mdp, None, each, 100) for each in (Everything(), "all-actions"))
    assert_close(own.mean, built_in.mean)
    with pytest.raises(tabpg.EstimatorError, match=r"Misspelt\.recursion.*'discount'"):
        tabpg.moments(mdp, None, Misspelt())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("statistic", [np.max, np.min, np.median])
def test_a_statistic_that_half_of_the_transitions_share_is_still_seen(statistic, seed):
    def scaled(step):
        return {"term": step.reward / statistic(abs(step.reward)), "decay": step.gamma}

    with pytest.raises(tabpg.EstimatorError, match="on the others"):
        tabpg.moments(tabpg.garnet(5, 2, 2, gamma=0.9, seed=seed), None, tabpg.Trace(scaled))


def test_the_usual_fields_of_a_subclass_work_or_are_refused():
    @dataclass(frozen=True, eq=False, repr=False)
    class Plain(tabpg.LikelihoodRatio):
        discount_states: bool = True

        def recursion(self, step):
            return {"term": step.reward, "decay": step.gamma}

    @dataclass(frozen=True, eq=False, repr=False)
    class OffPolicy(Plain):
        behavior: object = "uniform"

    mdp = tabpg.garnet(5, gamma=0.5, horizon=6)
    for discounts in (True, False):
        own, built_in = (kind(discount_states=discounts) for kind in (Plain, tabpg.Reinforce))
        assert tabpg.moments(mdp, None, own).mean == pytest.approx(
            tabpg.moments(mdp, None, built_in).mean
        )
    with pytest.raises(tabpg.EstimatorError, match="Spell it behaviour"):
        OffPolicy()
