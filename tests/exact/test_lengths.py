import numpy as np
import pytest
from numpy.testing import assert_allclose

import tabpg
from tabpg.exact.lengths import expected_steps
from tabpg.policies.tabular import bind
from tests import naive_exact as naive
from tests.naive import episodes


@pytest.mark.parametrize("kind", ["softmax", "per-step"])
def test_lengths_agree_with_enumeration(kind):
    mdp, policy = naive.random_case("horizon", kind)
    expected = sum(chance * len(path) for chance, path in episodes(mdp, policy, 2))
    assert_allclose(expected_steps(policy.on(mdp), 2), expected)


@pytest.mark.parametrize("cut", [None, 10**4, 10**18])
def test_the_corridor_takes_twelve_steps_whatever_gamma_is(cut):
    assert_allclose(expected_steps(bind(naive.corridor(gamma=0.5), None), cut), 12)


@pytest.mark.parametrize("cut", [10**9, 10**12, 10**15])
def test_a_rare_end_under_a_huge_cut(cut):
    policy = tabpg.Direct([[1 - 1e-12, 1e-12]]).on(naive.certain({0: [(0, 1.0), (None, 1.0)]}))
    assert_allclose(expected_steps(policy, cut), -np.expm1(-1e-12 * cut) * 1e12, rtol=1e-9)


@pytest.mark.parametrize("size", [3, 700])
def test_episodes_that_may_never_end(size):
    moves = {0: [(None, 1.0), (1, 1.0)]} | {s: [(s % (size - 1) + 1, 1.0)] for s in range(1, size)}
    policy = bind(naive.certain(moves), None)
    assert expected_steps(policy, None) == np.inf
    assert_allclose(expected_steps(policy, 10**10), (1 + 10**10) / 2, rtol=1e-13)
    assert expected_steps(tabpg.Direct(np.tile([1, 0], (size, 1))).on(policy.mdp), None) == 1


def test_a_model_that_cannot_end():
    policy = bind(tabpg.garnet(10), None)
    assert expected_steps(policy, None) == np.inf
    assert_allclose(expected_steps(policy, 10**17), 1e17)
