"""Slow, obvious twins of the linear-quadratic solvers."""

import numpy as np

from tabpg import LQ, Deterministic, Gaussian

SCALAR = LQ(0.7, 1, 1, 1)
DOUBLE_INTEGRATOR = LQ([[1, 0.1], [0, 1]], [0, 0.1], 1, 0.1, gamma=1)


def random_case(seed, n=3, m=2, stds=None, affine=False, per_step=False, **options):
    """A model with full matrices, and a stable policy with `stds` (m unless given) spreads."""
    rng = np.random.default_rng(seed)

    def definite(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + 0.3 * np.eye(size)

    def contraction(*shape):
        matrix = rng.normal(size=shape)
        return matrix / np.linalg.norm(matrix, 2, axis=(-2, -1), keepdims=True)

    options = {"gamma": 0.8, "start": definite(n), "noise": 0.3 * definite(n)} | options
    lq = LQ(0.6 * contraction(n, n), contraction(n, m), definite(n), definite(m), **options)
    features = contraction(2, n + 1) if affine else None
    gain = 0.3 * contraction(*[lq.horizon] * per_step, m, 2 if affine else n)
    if stds == 0:
        return lq, Deterministic(gain, features)
    return lq, Gaussian(gain, rng.uniform(0.5, 1, stds or m), features)


def parts(lq, policy, theta):
    """The gain at each step, the features' slope and constant, and the std of each action."""
    n, m = lq.B.shape
    features = np.eye(n) if policy.features is None else policy.features
    gains = theta[: policy.gain.size].reshape(-1, m, len(features))
    std = theta[policy.gain.size :] * np.ones(m) if theta.size > gains.size else np.zeros(m)
    return gains, features[:, :n], features[:, n:].sum(axis=1), std


def state_moments(lq, policy, theta, steps):
    """The state's mean and covariance, and the expected reward, step by step."""
    gains, slope, constant, std = parts(lq, policy, theta)
    mean, covariance = np.zeros(len(lq.A)), lq.start
    for t in range(steps):
        gain = gains[min(t, len(gains) - 1)]
        K, action = gain @ slope, -gain @ (slope @ mean + constant)
        cost = mean @ lq.Q @ mean + action @ lq.R @ action + np.trace(lq.Q @ covariance)
        cost = cost + np.trace(lq.R @ (K @ covariance @ K.T + np.diag(std**2)))
        yield mean, covariance, -cost
        closed = lq.A - lq.B @ K
        mean = lq.A @ mean + lq.B @ action
        covariance = closed @ covariance @ closed.T + lq.B @ np.diag(std**2) @ lq.B.T + lq.noise


def objective(lq, policy, theta=None, steps=200):
    """J as a plain sum of expected rewards. It takes a complex theta."""
    theta = policy.theta if theta is None else theta
    path = state_moments(lq, policy, theta, min(steps, lq.horizon or steps))
    return sum(lq.gamma**t * reward for t, (*_, reward) in enumerate(path))


def complex_step(function, theta):
    return np.array([function(theta + 1e-30j * axis).imag * 1e30 for axis in np.eye(len(theta))])


def gradient(lq, policy, steps=200):
    return complex_step(lambda theta: objective(lq, policy, theta, steps), policy.theta)
