import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabpg
from tests import naive, naive_groups


@pytest.mark.parametrize("options", [{"horizon": 5}, {"horizon": None}])
def test_the_episodes_are_those_that_sample_draws(options):
    mdp = naive.tiny_model(3, noise=True, **options)
    policy = naive_groups.policy("softmax", mdp)
    batch = tabpg.rollout(mdp, policy, n=200, seed=3, layout="flat", lam=0.5)
    drawn = tabpg.sample(mdp, policy, "gae:lam=0.5", n=200, seed=3)
    scores = naive.scores(mdp, policy, 0)[batch.states, batch.actions]
    assert drawn.steps == len(batch.rewards)
    assert_allclose(mdp.gamma**batch.t * batch.advantages @ scores / 200, drawn.mean.ravel())


def test_layouts_hold_the_same_steps_and_seeds_differ():
    mdp = naive.tiny_model(3, horizon=6)
    flat = tabpg.rollout(mdp, layout="flat")
    for layout in "padded", "packed":
        batch = tabpg.rollout(mdp, layout=layout, time_major=True)
        assert_array_equal(batch.rewards.T[batch.mask.T], flat.rewards)
    first = tabpg.rollout(mdp, n=1, layout="episode").rewards
    assert_array_equal(first, flat.rewards[: flat.lengths[0]])
    assert not np.array_equal(tabpg.rollout(mdp, seed=1).lengths, flat.lengths)


def test_a_group_shares_its_start():
    batch = tabpg.rollout(tabpg.token_tree(5), n=120, group=4)
    starts = batch.states[:, 0].reshape(30, 4)
    assert (starts == starts[:, :1]).all() and len(np.unique(starts)) == 5
    assert_array_equal(batch.group_ids, np.arange(120) // 4)


def test_a_cut_truncates_and_the_critic_is_exact_unless_given():
    mdp = tabpg.garnet(4, gamma=0.5)
    batch = tabpg.rollout(mdp, max_steps=3)
    assert batch.truncated[:, 2].all() and not batch.terminated.any()
    assert_allclose(batch.values, tabpg.solve(mdp).V[batch.states])
    given = tabpg.rollout(mdp, critic=np.arange(4))
    assert given.rewards.shape == (64, 34)
    assert_array_equal(given.next_values, given.next_states)


def test_an_endless_task_needs_a_cut_and_perhaps_a_critic():
    with pytest.raises(tabpg.NeverEndsError, match="max_steps"):
        tabpg.rollout(tabpg.garnet(4, average=True))
    assert tabpg.rollout(tabpg.garnet(4, average=True), max_steps=5).gamma == 1
    with pytest.raises(tabpg.NeverEndsError, match="critic=0"):
        tabpg.rollout(tabpg.garnet(4, gamma=1), max_steps=5)
    assert tabpg.rollout(tabpg.garnet(4, gamma=1), max_steps=5, critic=0).mask.all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 0}, "at least 1"),
        ({"n": 1e12}, "fewer episodes"),
        ({"group": 5}, "multiple of the group"),
        ({"layout": "episode"}, "one episode"),
        ({"critic": [1, 2]}, "shape"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused(options, words):
    with pytest.raises(tabpg.TabpgError, match=words):
        tabpg.rollout(tabpg.token_tree(), **options)
