import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tabpg
from tabpg.studies import assessment, comparison
from tests import naive


@pytest.mark.parametrize("exact", [True, False])
def test_dropping_the_discount_and_a_wrong_critic_are_biased(exact):
    specs = ["reinforce", "reinforce:discount_states=false", tabpg.GAE(0.5, critic=[3, -2, 0])]
    rows = tabpg.compare(naive.tiny_model(1), None, specs, n=200_000, exact=exact)
    assert [row.verdict for row in rows] == ["unbiased", "biased", "biased"]
    assert [row.sampled_verdict for row in rows] == ["unbiased", "biased", "biased"]
    assert [row.exact_variance is not None for row in rows] == [exact] * 3
    assert ("could have missed a bias below" in repr(rows)) != exact


def test_a_row_holds_what_sample_and_moments_give():
    mdp = tabpg.load("short-corridor")
    result = tabpg.compare(mdp, None, "reinforce:baseline=value", n=5000, seed=3)
    row = result["Reinforce: baseline=value"]
    assert_array_equal(row.mean, tabpg.sample(mdp, None, row.name, 5000, 3).mean)
    assert pytest.approx(-12) == result.J
    assert row.error == pytest.approx(np.linalg.norm(row.mean - [2, -2]) / np.sqrt(8))
    assert row.episodes_needed == pytest.approx(row.exact_total_variance / (0.01 * 8), abs=1)
    assert row.steps_needed == 12 * row.episodes_needed
    assert json.loads(json.dumps(result.to_dict()))["estimators"][0]["name"] == row.name


def test_the_episodes_needed_do_give_a_ten_percent_error():
    mdp = naive.tiny_model(2)
    row = tabpg.compare(mdp, None, "reinforce", n=100)[0]
    means = [tabpg.sample(mdp, n=row.episodes_needed, seed=seed).mean for seed in range(300)]
    squares = [np.sum((mean - row.target) ** 2) / np.sum(row.target**2) for mean in means]
    assert abs(np.mean(squares) - 0.01) < 4 * np.std(squares) / np.sqrt(300)


def test_the_default_set_leaves_out_what_does_not_exist_but_a_request_is_refused():
    mdp = tabpg.load("gridworld-5x5")
    result = tabpg.compare(mdp, n=100)
    assert list(result.skipped) == ["total-return"]
    assert "may never end" in repr(result) and len(result) == 6
    with pytest.raises(tabpg.NeverEndsError):
        tabpg.compare(mdp, None, ["reinforce", "total-return"], n=100)


def test_with_no_n_short_and_long_episodes_get_similar_work(monkeypatch):
    monkeypatch.setattr(comparison, "BUDGET", 2e7)
    for mdp in (naive.tiny_model(), tabpg.load("cliff-walking")):
        row = tabpg.compare(mdp, None, "reinforce")[0]
        assert 0.5 < (row.steps + 12 * row.n) / 2e7 < 1.2


def test_a_model_too_large_for_the_exact_variance_goes_on_with_sampling(monkeypatch):
    monkeypatch.setattr(assessment, "EXACT_PATIENCE", 0.0)
    result = tabpg.compare(tabpg.garnet(300, gamma=0.5), None, "reinforce", n=1000)
    assert result[0].exact_variance is None and result[0].exact_mean is not None
    assert "too large" in repr(result)


def test_a_gradient_of_zero_is_no_yardstick():
    flat = tabpg.MDP(np.full((2, 2, 2), 0.5), [0.1, 0.7], gamma=0.9)
    for row in tabpg.compare(flat, tabpg.Softmax([[0.3, 0], [0, 1]]), n=1000):
        assert row.verdict == "unbiased" and row.sampled_verdict != "biased"
        assert row.error is None


@pytest.mark.parametrize("name", [problem.name for problem in tabpg.problems()])
def test_every_problem_is_compared_and_samples_agree_with_exact_means(name):
    result = tabpg.compare(tabpg.load(name), n=500)
    assert len(result) >= 3
    assert "far from the exact mean" not in repr(result)


def test_a_fit_is_never_called_unbiased():
    mdp = naive.tiny_model(1, gamma=0.5, aliased=True)
    rows = tabpg.compare(mdp, None, ["natural:batch=500", "enac:batch=500"], n=30)
    assert [row.verdict for row in rows] == ["consistent", "biased"]


def test_the_weak_derivative_is_judged_on_a_deterministic_policy():
    row = tabpg.compare(naive.tiny_model(), tabpg.Direct([[1, 0]] * 3), "weak-derivative", 50_000)[
        0
    ]
    assert row.sampled_verdict == "unbiased"


def test_a_sample_that_saw_no_reward_does_not_promise_a_cheap_estimate():
    result = tabpg.compare(tabpg.load("frozen-lake-8x8"), None, "weak-derivative", 100, seed=1)
    assert result[0].total_variance == 0
    assert np.isnan(result[0].episodes_needed) and "far too low" in repr(result)


def test_a_comparison_can_be_pickled():
    result = tabpg.compare(naive.tiny_model(), None, ["gae", "rloo", "spsa"], n=100)
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_a_mapping_labels_the_rows():
    result = tabpg.compare(naive.tiny_model(), None, {"theirs": "gae", "mine": "reinforce"}, n=100)
    assert [record["estimator"] for record in result.records] == ["theirs", "mine"]
    assert result["mine"].sample.name == "reinforce"
    with pytest.raises(tabpg.EstimatorError, match="Did you mean 'mine'"):
        result["mien"]


def test_estimators_that_look_alike_get_rows_that_can_be_told_apart():
    critics = [tabpg.GAE(critic=np.full(3, value)) for value in (0.0, 1.0)]
    table = tabpg.compare(tabpg.garnet(3, 2, 2), None, critics, n=100)
    assert [row.name for row in table] == ["gae:critic=array", "gae:critic=array (2)"]
    assert table["gae:critic=array (2)"] is table[1]
