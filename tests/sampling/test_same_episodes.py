"""A sample's mean and variance are, to rounding, those of its own episodes weighed by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.sampling import estimates, jobs
from tests import naive
from tests.naive_moments import random_policy


def assert_moments_of(rows, found):
    assert_allclose(found.mean.ravel(), rows.mean(axis=0), atol=1e-12)
    assert_allclose(found.variance.ravel(), rows.var(axis=0, ddof=1), atol=1e-12)


def reinforce_rows(mdp, policy, n):
    batch = tabpg.rollout(mdp, policy, n=n)
    paid = batch.mask * batch.rewards * mdp.gamma ** np.arange(batch.mask.shape[1])
    to_come = paid[:, ::-1].cumsum(axis=1)[:, ::-1]
    return np.einsum(
        "et,etd->ed", to_come, naive.scores(mdp, policy, 0)[batch.states, batch.actions]
    )


@pytest.mark.parametrize("kind", ["softmax", "dense", "sparse"])
@pytest.mark.parametrize("n", [2, 7, 1501])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_however_the_episodes_are_split_and_merged(kind, n, in_pieces, monkeypatch):
    """1,501 episodes fill several blocks, and small calls make many chunks and shards of them."""
    if in_pieces:
        monkeypatch.setattr(jobs, "CALL_COST", 200)
        monkeypatch.setattr(estimates, "_CHUNKS_PER_SHARD", 3)
    mdp = naive.tiny_model(1, noise=True, horizon=9)
    policy = random_policy(kind, mdp, np.random.default_rng(0))
    assert_moments_of(reinforce_rows(mdp, policy, n), tabpg.sample(mdp, policy, n=n))


def test_the_cut_of_an_endless_episode_loses_next_to_nothing():
    mdp = tabpg.MDP(np.ones((1, 2, 1)), [[1.0, 0.0]], gamma=0.9)
    assert_allclose(tabpg.sample(mdp, None, "all-actions", n=2).mean, [[2.5, -2.5]], rtol=1e-9)


def test_all_actions_follows_a_policy_that_changes_under_a_critic_that_does_not():
    mdp = tabpg.MDP(np.ones((1, 2, 1)), [[1.0, 0.0]], gamma=0.9, horizon=3)
    policy = random_policy("per-step", mdp, np.random.default_rng(0))
    case = mdp, policy, tabpg.AllActions(critic=np.array([[2.0, -1.0]]))
    assert_allclose(tabpg.sample(*case, n=2).mean.ravel(), naive.moments(*case)[0])
