"""Slow, obvious twins of the exact solvers: dense matrices, complex steps and enumeration."""

import itertools

import numpy as np
import scipy.sparse as sp

import tabpg
from tests.naive import probabilities

OBJECTIVES = {
    "discounted": {"gamma": 0.9},
    "episodic": {"gamma": 1.0, "stop": 0.3},
    "horizon": {"gamma": 0.95, "horizon": 4, "stop": 0.1},
    "average": {"average": True},
    "multichain": {"average": True, "classes": True},
}
POLICIES = ("softmax", "aliased", "gibbs", "sparse", "kernel", "functional", "direct", "per-step")
CASES = [
    (objective, kind)
    for objective in OBJECTIVES
    for kind in POLICIES
    if kind != "per-step" or objective == "horizon"
]


def random_model(seed, states=6, actions=3, stop=0.0, classes=False, **options):
    """With `classes`, states {0, 1} and {2, 3} are closed, and the others lead there or end."""
    rng, rows = np.random.default_rng(seed), []
    for s, a in itertools.product(range(states), range(actions)):
        if s == 1 and a == actions - 1:
            continue
        closed = classes and s < 4
        targets = rng.integers(2, size=3) + s // 2 * 2 if closed else rng.integers(states, size=3)
        for target, p in zip(targets, rng.dirichlet([2, 2, 2]), strict=True):
            ending = 0.1 if classes and not closed else stop
            rows.append((s, a, int(target), p * (1 - ending), rng.normal(s % 3, 1), False))
            rows.append((s, a, int(target), p * ending, rng.normal(), True))
    return tabpg.MDP.from_outcomes(rows, start=rng.dirichlet(np.ones(states)), **options)


def random_case(objective, kind, seed=0, states=6):
    mdp, rng = random_model(seed, states, **OBJECTIVES[objective]), np.random.default_rng(seed + 1)
    if kind == "aliased":
        mdp = mdp.replace(observation=[0, 1, *(np.arange(states - 2) % 2 * 2)])
    shape = mdp.offered.shape
    if kind in ("gibbs", "sparse"):
        features = rng.normal(size=(*shape, 4)) * (rng.random((*shape, 4)) < 0.6)
        features = features if kind == "gibbs" else sp.csr_array(features.reshape(-1, 4))
        return mdp, tabpg.Gibbs(features, rng.normal(size=4))
    if kind in ("kernel", "functional"):
        gram = np.exp(-abs(np.subtract.outer(np.arange(states), np.arange(states))))
        return mdp, tabpg.Kernel(gram, rng.normal(size=shape), functional=kind == "functional")
    if kind == "direct":
        table = rng.uniform(0.3, 1, shape) * mdp.offered
        return mdp, tabpg.Direct(table / table.sum(axis=1, keepdims=True))
    return mdp, tabpg.Softmax(
        rng.normal(size=(mdp.horizon, *shape) if kind == "per-step" else shape)
    )


def dense_model(mdp):
    """P as (S, A, S + 1), where the extra state is the end, and R as (S, A)."""
    size, columns = mdp.n_states, mdp.columns
    P, R = np.zeros((size, mdp.n_actions, size + 1)), np.zeros((size, mdp.n_actions))
    targets = np.where(columns.terminated, size, columns.next_state)
    np.add.at(P, (columns.state, columns.action, targets), columns.probability)
    np.add.at(R, (columns.state, columns.action), columns.probability * columns.reward)
    return P, R


def limit_matrix(chain):
    """P* of an (S, S + 1) chain, by squaring the lazy chain, which has the same one."""
    size = len(chain)
    power = (np.vstack([chain, np.eye(size + 1)[-1]]) + np.eye(size + 1)) / 2
    for _ in range(40):
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)
    return power[:size, :size]


def values(mdp, pi_at, entropy=0.0):
    """J from each state. `pi_at(t)` is (S, A), and may be complex."""
    P, R = dense_model(mdp)

    def step(t):
        pi = pi_at(t)
        rewards = R - entropy * np.log(np.where(pi == 0, 1, pi))
        return np.einsum("sa,saj->sj", pi, P), (pi * rewards).sum(axis=1)

    if mdp.horizon:
        V = np.zeros(mdp.n_states)
        for chain, rewards in map(step, reversed(range(mdp.horizon))):
            V = rewards + mdp.gamma * chain[:, :-1] @ V
        return V
    chain, rewards = step(0)
    if mdp.average:
        return limit_matrix(chain) @ rewards
    return np.linalg.solve(np.eye(mdp.n_states) - mdp.gamma * chain[:, :-1], rewards)


def objective(mdp, policy, theta=None, entropy=0.0):
    return mdp.start @ values(mdp, lambda t: probabilities(mdp, policy, t, theta), entropy)


def gradient(mdp, policy, entropy=0.0):
    """By complex step. A functional gradient is gram⁻¹ times the ordinary one."""
    nudges = 1e-30j * np.eye(policy.theta.size).reshape(-1, *policy.theta.shape)
    slopes = [objective(mdp, policy, policy.theta + nudge, entropy).imag for nudge in nudges]
    result = 1e30 * np.reshape(slopes, policy.theta.shape)
    return np.linalg.solve(policy.gram, result) if getattr(policy, "functional", False) else result


def deterministic_policies(mdp):
    """Every stationary one, as an (S, A) table."""
    options = [np.flatnonzero(row) if row.any() else [0] for row in mdp.available]
    return (np.eye(mdp.n_actions)[list(choice)] for choice in itertools.product(*options))


def corridor(**options):
    """Sutton and Barto's short corridor, whose actions are right and left."""
    moves = {0: (1, 0), 1: (0, 2), 2: (3, 1)}
    rows = [(s, a, moves[s][a], 1.0, -1.0) for s in moves for a in range(2)]
    features = np.tile(np.eye(2), (4, 1, 1))
    return tabpg.MDP.from_outcomes(rows, **{"gamma": 1, "start": 0, "features": features} | options)


def certain(moves, **options):
    """A deterministic model from {state: [(next state or None to end, reward), ...]}."""
    rows = [
        (s, a, s if target is None else target, 1.0, reward, target is None)
        for s, actions in moves.items()
        for a, (target, reward) in enumerate(actions)
    ]
    return tabpg.MDP.from_outcomes(rows, **{"gamma": 1, "start": 0} | options)
