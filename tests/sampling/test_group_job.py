import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabpg
from tests import naive, naive_groups

SPECS = [
    "rloo:group=3",
    "dr-grpo:group=3,length=group",
    "grpo:group=3",
    "grpo:group=3,deviation=sample,epsilon=0.5,length=none",
]


@pytest.mark.parametrize("kind", naive_groups.POLICIES)
@pytest.mark.parametrize("spec", SPECS)
def test_estimates_follow_the_formula_on_the_rolled_out_episodes(kind, spec):
    mdp = naive.tiny_model(3, noise=True, horizon=4)
    policy = naive_groups.policy(kind, mdp)
    drawn = tabpg.sample(mdp, policy, spec, n=50, seed=7)
    batch = tabpg.rollout(mdp, policy, n=150, seed=7, group=3)
    psi = np.array([naive.scores(mdp, policy, t) for t in range(4)])
    scores = (psi[batch.t, batch.states, batch.actions] * batch.mask[..., None]).sum(1)
    returns = (mdp.gamma**batch.t * batch.rewards).sum(1).reshape(50, 3)
    weights = naive_groups.advantages(drawn.estimator, returns, batch.lengths.reshape(50, 3))
    rows = (weights[..., None] * scores.reshape(50, 3, -1)).mean(1)
    assert drawn.steps == batch.mask.sum()
    assert_allclose(drawn.mean.ravel(), rows.mean(0), atol=1e-12)
    assert_allclose(drawn.variance.ravel(), rows.var(0, ddof=1), atol=1e-11)
    alone = tabpg.sample(mdp, policy, spec, n=50, seed=7, variance=False)
    assert_allclose(alone.mean, drawn.mean, atol=1e-12)


@pytest.mark.parametrize("spec", SPECS)
def test_a_large_sample_meets_its_own_exact_mean_and_no_other(spec):
    mdp = tabpg.token_tree(3, difficulty=[0.2, 0.5, 0.9])
    drawn = tabpg.sample(mdp, None, spec, n=300_000)
    error = drawn.stderr + 1e-15
    for other in SPECS:
        worst = abs((drawn.mean - tabpg.moments(mdp, None, other).mean) / error).max()
        assert worst < 4.5 if other == spec else worst > 10


def test_a_seed_gives_the_same_bits_on_any_threads():
    one, three = (tabpg.sample(tabpg.token_tree(), None, "grpo", threads=k) for k in (1, 3))
    assert_array_equal(one.variance, three.variance)


def test_a_group_too_large_to_hold_is_refused():
    with pytest.raises(tabpg.TooLargeError, match="fewer episodes"):
        tabpg.sample(tabpg.garnet(5, horizon=1000), None, "rloo:group=1e6")
