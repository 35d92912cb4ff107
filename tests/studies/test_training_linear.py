from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tabpg
from tabpg import train
from tabpg.studies import training
from tabpg.studies.learning.routes import route_for

A, B = [[0.6, 0.2], [0.0, 0.5]], [[1.0, 0.1], [0.3, 0.8]]
ENDLESS = tabpg.LQ(A, B, np.eye(2), [[1, 0.2], [0.2, 0.5]], gamma=0.8, noise=0.1 * np.eye(2))
TIMED = ENDLESS.replace(horizon=4)
AFFINE = tabpg.Gaussian([[0.1, 0.2], [0.0, -0.1]], [0.5, 0.8], [[1, 0.5, 0], [0, 1, 0.3]])
BY_STEP = tabpg.Gaussian(np.random.default_rng(0).normal(0, 0.1, (4, 2, 2)), 0.6)
CASES = [(ENDLESS, AFFINE), (TIMED, AFFINE), (TIMED, BY_STEP)]
SPECS = [
    *("exact", "reinforce", "reinforce:baseline=value", "gae", "gae:max_steps=2"),
    *("q-critic:baseline=value", "total-return:baseline=value,stop=geometric"),
]
STILL = tabpg.Deterministic(AFFINE.gain)


@pytest.mark.parametrize(
    ("lq", "policy", "spec"),
    [(*case, spec) for case in CASES for spec in SPECS]
    + [(lq, STILL, "model-based:baseline=value") for lq in (ENDLESS, TIMED)],
)
def test_the_compiled_and_general_routes_agree(lq, policy, spec, monkeypatch):
    entropy = 0.0 if policy is STILL else 0.1
    climb = partial(train, lq, policy, spec, 3, 5, 0.002, seeds=1, entropy=entropy)
    compiled = climb()
    monkeypatch.setattr(training, "route_for", partial(route_for, compiled=False))
    general = climb()
    assert not general.diverged.any()
    # The routes may cut an endless episode at different steps, each where 1e-10 of it is left.
    for key in ("theta", "J", "gradient_norm"):
        assert_allclose(getattr(compiled, key), getattr(general, key), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("lq", "policy"), CASES)
def test_natural_and_trust_region_steps(lq, policy):
    truth, climb = tabpg.solve(lq, policy), partial(train, lq, policy, "exact", 1, 1, 1e-6, seeds=1)
    step = (climb(optimizer="natural:damping=0").theta[0] - policy.theta) / 1e-6
    assert_allclose(step, truth.natural_gradient, atol=1e-8)
    step = climb(optimizer="trust-region").theta[0] - policy.theta
    visits = (1 - 0.8 ** (lq.horizon or np.inf)) / 0.2
    assert_allclose(step @ truth.fisher @ step / 2 / visits, 1e-6, rtol=0.03)


def test_exact_ascent_finds_the_riccati_gain():
    lq = tabpg.load("lq-scalar").replace(gamma=1)
    result = train(lq, tabpg.Deterministic(0.2), "exact", rate=0.05, seeds=1)
    assert_allclose(result.theta, [[0.392250221572]])


def test_an_unstable_gain_is_a_divergence_and_the_rest_go_on():
    climb = partial(train, tabpg.load("lq-scalar"), updates=3, batch=4, rate=0.002)
    result = climb(seeds=40, threads=2)
    assert 0 < result.diverged.sum() < 40
    assert any("unstable" in each.reason for each in result.divergences)
    assert_array_equal(climb(seeds=5, seed=30, threads=1).J, result.J[30:35])


@pytest.mark.parametrize(("lq", "policy"), CASES)
def test_ppo_starts_as_gae_and_then_follows_its_surrogate(lq, policy):
    climb = partial(train, lq, policy, updates=1, batch=20_000, rate=0.02, seeds=1)
    first = climb("ppo:epochs=1,max_steps=4").theta[0]
    assert_allclose(first, climb("gae:max_steps=4").theta[0], atol=1e-12)
    free = climb("ppo:epochs=2,clip=1e9,max_steps=4").theta[0] - first
    clipped = climb("ppo:epochs=2,clip=0.05,max_steps=4").theta[0] - first
    step = first - policy.theta
    assert 0.5 < free @ step / (step @ step) < 1
    assert clipped @ step < 0.9 * free @ step


@pytest.mark.parametrize("lq", [ENDLESS, TIMED])
def test_the_actor_critic_learns_its_critic_and_improves(lq):
    critics = train(lq, AFFINE, "online-actor-critic", 60, 256 if lq.horizon else 8, 0, seeds=16)
    errors = critics.critic - tabpg.solve(lq, AFFINE).V.form
    assert (abs(errors.mean(axis=0)) < 5 * errors.std(axis=0) / 4 + 0.01).all()
    result = train(lq, AFFINE, "online-actor-critic", 100, rate=0.003, seeds=4, floor=0.1)
    assert (result.gap[:, -1] < 0.5 * result.gap[:, 0]).all()
