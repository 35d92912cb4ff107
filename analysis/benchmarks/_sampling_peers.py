"""REINFORCE as a skilled user would write it in JAX and in Numba.

Each function prepares its tables and returns a callable that gives (mean, mean square).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numba
import numpy as np

from analysis.benchmarks._workloads import Workload

jax.config.update("jax_enable_x64", True)


def jax_episodes(work: Workload, gamma: float, horizon: int) -> Callable:
    """A function of (probabilities, key, count) that gives each step's pair and weight, (H, count).

    It draws by inversion from single-precision uniforms, all made in one call.
    """
    n_actions = work.reward.shape[1]
    successor = jnp.asarray(work.successor.reshape(work.reward.size, -1), jnp.int32)
    thresholds = jnp.asarray(work.probability.cumsum(-1)[..., :-1], jnp.float32)
    thresholds = thresholds.reshape(work.reward.size, -1)
    reward, discount = jnp.asarray(work.reward.ravel()), gamma ** jnp.arange(horizon)[:, None]

    def episodes(pi, key, count):
        choices = jnp.cumsum(pi, -1)[:, :-1].astype(jnp.float32)
        uniforms = jax.random.uniform(key, (horizon + 1, 2, count, 1), jnp.float32)

        def step(state, uniform):
            pair = state * n_actions + (uniform[0] >= choices[state]).sum(-1, dtype=jnp.int32)
            return successor[pair, (uniform[1] >= thresholds[pair]).sum(-1, dtype=jnp.int32)], pair

        start = (uniforms[0, 0, :, 0] * len(pi)).astype(jnp.int32)
        pairs = jax.lax.scan(step, start, uniforms[1:])[1]
        paid = discount * reward[pairs]
        to_go = jax.lax.scan(lambda G, r: (G + r, G + r), jnp.zeros(count), paid, reverse=True)[1]
        return pairs, to_go

    return episodes


def jax_vmapped_episodes(work: Workload, gamma: float, horizon: int) -> Callable:
    """The same, written the usual way: one episode, a key for each, and `vmap`."""
    n_actions = work.reward.shape[1]
    successor, reward = jnp.asarray(work.successor, jnp.int32), jnp.asarray(work.reward.ravel())
    thresholds, starts = jnp.asarray(work.probability.cumsum(-1)[..., :-1]), work.start.cumsum()
    discount = gamma ** jnp.arange(horizon)

    def episode(choices, key):
        def step(state, uniform):
            action = (uniform[0] >= choices[state]).sum(dtype=jnp.int32)
            branch = (uniform[1] >= thresholds[state, action]).sum(dtype=jnp.int32)
            return successor[state, action, branch], state * n_actions + action

        uniforms = jax.random.uniform(key, (horizon + 1, 2), jnp.float32)
        start = jnp.searchsorted(jnp.asarray(starts[:-1]), uniforms[0, 0]).astype(jnp.int32)
        pairs = jax.lax.scan(step, start, uniforms[1:])[1]
        paid = discount * reward[pairs]
        return pairs, jax.lax.scan(lambda G, r: (G + r, G + r), 0.0, paid, reverse=True)[1]

    def episodes(pi, key, count):
        keys = jax.random.split(key, count)
        return jax.vmap(episode, (None, 0), 1)(jnp.cumsum(pi, -1)[:, :-1], keys)

    return episodes


def jax_score_sum(pi, pairs, weights):
    """Σ weight · score for a tabular softmax."""
    credit = jnp.zeros(pi.size).at[pairs.ravel()].add(weights.ravel()).reshape(pi.shape)
    return credit - pi * credit.sum(-1, keepdims=True)


def jax_sample(
    work: Workload,
    gamma: float,
    horizon: int,
    n: int,
    variance: bool,
    chunk: int,
    gibbs: tuple[np.ndarray, np.ndarray] | None = None,
    walker: Callable = jax_episodes,
) -> Callable:
    """`gibbs` is (features, theta), in place of the workload's tabular theta."""
    episodes = walker(work, gamma, horizon)
    features, theta = gibbs or (None, work.theta)

    @jax.jit
    def run(theta, features, key):
        pi = jax.nn.softmax(theta if features is None else features @ theta)
        if features is not None:
            scores = (features - pi[:, None] @ features).reshape(pi.size, -1)

        def add(sums, key):
            pairs, weights = episodes(pi, key, chunk)
            if not variance:
                return sums.at[0].add(jax_score_sum(pi, pairs, weights)), None
            if features is None:
                each = jax.vmap(jax_score_sum, (None, 1, 1))(pi, pairs, weights)
            elif pi.size <= 5 * horizon:  # With few pairs, credit first and one product is quicker.
                each = (
                    jnp.zeros((chunk, pi.size)).at[jnp.arange(chunk), pairs].add(weights) @ scores
                )
            else:
                each = (weights[..., None] * scores[pairs]).sum(0)
            return sums + jnp.stack([each.sum(0), (each * each).sum(0)]), None

        keys = jax.random.split(key, n // chunk)
        return jax.lax.scan(add, jnp.zeros((2, *theta.shape)), keys)[0] / (len(keys) * chunk)

    return lambda: np.asarray(run(theta, features, jax.random.key(0)))


def numba_sample(work: Workload, gamma: float, horizon: int, n: int) -> Callable:
    def run():
        pi = np.exp(work.theta)
        pi /= pi.sum(1, keepdims=True)
        model = work.successor, work.probability.cumsum(-1), work.reward
        parts = numba.get_num_threads()
        return _numba_sample(*model, pi, gamma ** np.arange(horizon), n // parts, parts).mean(0)

    return run


@numba.njit(parallel=True)
def _numba_sample(successor, thresholds, reward, pi, discount, n, parts):
    n_states, n_actions = pi.shape
    sums = np.zeros((parts, 2, n_states, n_actions))
    for part in numba.prange(parts):
        path, estimate = np.empty((len(discount), 2), np.int64), np.zeros(pi.shape)
        for _ in range(n):
            state = np.random.randint(n_states)
            for t in range(len(discount)):
                action, left = 0, np.random.random() - pi[state, 0]
                while left > 0 and action < n_actions - 1:
                    action += 1
                    left -= pi[state, action]
                branch, uniform = 0, np.random.random()
                for k in range(thresholds.shape[2] - 1):
                    branch += uniform >= thresholds[state, action, k]
                path[t, 0], path[t, 1], state = state, action, successor[state, action, branch]
            to_go = 0.0
            for t in range(len(discount) - 1, -1, -1):
                state, action = path[t, 0], path[t, 1]
                to_go += discount[t] * reward[state, action]
                for other in range(n_actions):
                    estimate[state, other] += to_go * ((other == action) - pi[state, other])
            for state in range(n_states):
                for action in range(n_actions):
                    value, estimate[state, action] = estimate[state, action], 0.0
                    sums[part, 0, state, action] += value
                    sums[part, 1, state, action] += value * value
    return sums / n
