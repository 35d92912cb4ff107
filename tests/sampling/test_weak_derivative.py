import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabpg
from tabpg.sampling.jobs import weak_derivative as weak
from tabpg.sampling.significance import bias_test
from tests import naive
from tests.estimator_cases import CASES, verdict

SPECS = "weak-derivative", "weak-derivative:splits=all", "weak-derivative:common=false"


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("case", CASES)
def test_it_is_unbiased(case, spec):
    found = tabpg.sample(*CASES[case], spec)
    assert verdict(found, tabpg.solve(*CASES[case]).gradient) == "unbiased"
    assert tabpg.moments(*CASES[case], spec).biased is False


@pytest.mark.parametrize("gamma", [0, 0.9])
def test_it_is_unbiased_where_nothing_ends(gamma):
    mdp = tabpg.garnet(6, gamma=gamma)
    assert verdict(tabpg.sample(mdp, None, SPECS[0]), tabpg.solve(mdp).gradient) == "unbiased"


def test_a_trunk_that_ignores_the_discount_is_seen(monkeypatch):
    monkeypatch.setattr(weak, "stopped_geometrically", lambda policy: policy)
    found = tabpg.sample(*CASES["horizon"], SPECS[0])
    assert verdict(found, tabpg.solve(*CASES["horizon"]).gradient) == "biased"


def test_it_needs_no_scores():
    mdp, policy = naive.tiny_model(), tabpg.Direct([[0, 1], [1, 0], [0.5, 0.5]])
    found = tabpg.sample(mdp, policy, SPECS[0])
    target = tabpg.solve(mdp, policy).gradient
    assert bias_test(found.mean, found.variance, found.n, target, 20.0).verdict == "unbiased"


def test_max_steps_gives_the_cut_objectives_gradient():
    found = tabpg.sample(*CASES["discounted"], "weak-derivative:max_steps=2")
    cut = tabpg.moments(*CASES["discounted"], "reinforce:max_steps=2")
    assert [verdict(found, cut.mean), verdict(found, cut.target)] == ["unbiased", "biased"]


def test_coupled_branches_cancel_noise_and_stop_when_they_meet():
    mdp = tabpg.MDP(np.ones((1, 2, 1)), [[0.0, 1.0]], gamma=1, horizon=10, noise=3.0)
    coupled, apart = (tabpg.sample(mdp, None, spec, n=2000) for spec in SPECS[::2])
    assert_allclose(coupled.mean, [[-2.5, 2.5]])
    assert coupled.variance.max() < 1e-20
    assert coupled.steps == 2000 * (10 + 2)
    assert_allclose(apart.variance, 2.5**2 * 18, rtol=4 * (2 / 2000) ** 0.5)


def test_a_model_with_no_choice_has_no_gradient():
    found = tabpg.sample(tabpg.garnet(3, 1), None, SPECS[0], n=10)
    assert not found.mean.any()


@pytest.mark.parametrize("spec", SPECS[:2])
@pytest.mark.parametrize("case", ["horizon", "per step", "gibbs", "direct"])
def test_threads_do_not_change_a_bit_nor_the_variance_the_mean(case, spec):
    one, three = (tabpg.sample(*CASES[case], spec, 70_000, threads=threads) for threads in (1, 3))
    assert_array_equal([one.mean, one.variance], [three.mean, three.variance])
    alone = tabpg.sample(*CASES[case], spec, 70_000, variance=False)
    assert_allclose(alone.mean, one.mean, atol=1e-12)


TRAP = tabpg.MDP.from_outcomes(
    [(0, 0, 2, 1, 1.0), (0, 1, 1, 1, 0.0), (1, 0, 1, 1, 1.0), (1, 1, 2, 1, 1.0)], gamma=1, start=0
)


@pytest.mark.parametrize("run", [tabpg.moments, tabpg.sample])
@pytest.mark.parametrize(
    ("mdp", "policy", "spec", "message"),
    [
        (tabpg.garnet(3, average=True), None, SPECS[0], "Use gpomdp"),
        (tabpg.garnet(3, gamma=1), None, SPECS[0], "horizon or max_steps"),
        (TRAP, tabpg.Direct([[1, 0], [1, 0], [0, 0]]), SPECS[0], "horizon or max_steps"),
        (tabpg.LQ([[0.5]], [[1]], [[1]], [[1]]), None, SPECS[0], "[Uu]se .*reinforce"),
        (naive.tiny_model(), None, "weak-derivative:splits=2", "one, all"),
    ],
)
def test_what_it_cannot_do_is_refused_with_a_remedy(run, mdp, policy, spec, message):
    with pytest.raises(tabpg.TabpgError, match=message):
        run(mdp, policy, spec)


def test_tables_kept_with_a_model_do_not_pass_to_its_replacement():
    used, fresh = tabpg.garnet(4, gamma=0.9), tabpg.garnet(4, gamma=0.5)
    before = tabpg.sample(used, None, "weak-derivative", n=200).mean
    after = tabpg.sample(used.replace(gamma=0.5), None, "weak-derivative", n=200).mean
    assert np.array_equal(after, tabpg.sample(fresh, None, "weak-derivative", n=200).mean)
    assert not np.array_equal(after, before)
