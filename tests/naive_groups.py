"""Slow, obvious twins of the group estimators: every ordered group, straight from the formulas."""

import itertools

import numpy as np

import tabpg
from tests import naive

POLICIES = ("softmax", "per-step", "gibbs", "kernel", "direct")


def policy(kind, mdp):
    rng, shape = np.random.default_rng(5), mdp.offered.shape
    if kind == "gibbs":
        return tabpg.Gibbs(rng.normal(size=(*shape, 3)), rng.normal(0, 0.5, 3))
    if kind == "kernel":
        return tabpg.Kernel(np.eye(shape[0]) + 0.3, rng.normal(0, 0.5, shape))
    if kind == "direct":
        return tabpg.Direct(rng.dirichlet(np.full(shape[1], 5), shape[0]))
    return tabpg.Softmax(rng.normal(0, 0.5, (mdp.horizon, *shape) if kind == "per-step" else shape))


def advantages(estimator, returns, lengths):
    """For groups in rows."""
    n = estimator.group
    if estimator.name == "rloo":
        result = returns - (returns.sum(1, keepdims=True) - returns) / (n - 1)
    else:
        result = returns - returns.mean(1, keepdims=True)
    if estimator.deviation:
        deviation = returns.std(1, ddof=int(estimator.deviation == "sample"), keepdims=True)
        result = result / np.where(deviation > 1e-12, deviation + estimator.epsilon, np.inf)
    if estimator.length:
        divisor = lengths if estimator.length == "own" else lengths.mean(1, keepdims=True)
        result = result / np.maximum(divisor, 1)
    return result


def moments(mdp, policy, estimator):
    """The flat mean and the covariance. With no cut, episodes must end within 6 steps."""
    steps, size = mdp.horizon or estimator.max_steps or 6, policy.theta.size
    psi = [naive.scores(mdp, policy, t) for t in range(steps)]
    mean, square = np.zeros(size), np.zeros((size, size))
    for start in np.flatnonzero(mdp.start):
        chances, paths = zip(*naive.episodes(mdp.replace(start=start), policy, steps), strict=True)
        returns = np.array([sum(mdp.gamma**u.t * u.reward for u in path) for path in paths])
        lengths = np.array([len(path) for path in paths])
        scores = [sum((psi[t][s, a] for t, s, a, *_ in path), np.zeros(size)) for path in paths]
        groups = np.array(list(itertools.product(range(len(paths)), repeat=estimator.group)))
        odds = mdp.start[start] * np.array(chances)[groups].prod(1)
        weights = advantages(estimator, returns[groups], lengths[groups])
        rows = (weights[..., None] * np.array(scores)[groups]).mean(1)
        mean, square = mean + odds @ rows, square + rows.T * odds @ rows
    return mean, square - np.outer(mean, mean)
