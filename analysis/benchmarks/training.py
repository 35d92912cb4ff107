"""`train`, set-up included, against REINFORCE with every seed in one JAX program."""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import tabpg
from analysis.benchmarks._sampling_peers import jax_episodes, jax_score_sum, jax_vmapped_episodes
from analysis.benchmarks._timing import Row, best_times
from analysis.benchmarks._workloads import Workload, garnet

GAMMA, HORIZON, BATCH, RATE = 0.99, 50, 16, 0.01
REPEATS, PATIENCE = 18, 12.0


def rows(quick: bool) -> Iterator[Row]:
    updates, seeds = (20, 32) if quick else (200, 128)
    work = garnet(16)
    mdp, policy = work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)
    train = partial(tabpg.train, mdp, policy, "reinforce", updates, BATCH, RATE, seeds=seeds)
    ours = train(record_every=updates).J[:, -1]

    names, peers = [], []
    for name, walker in ("JAX, vmap", jax_vmapped_episodes), ("JAX, tuned", jax_episodes):
        for together in (seeds,) if quick else (seeds, seeds // 4):
            peer = jax_train(walker(work, GAMMA, HORIZON), work, updates, seeds, together)
            theirs = tabpg.landscape(mdp, policy, peer()).J
            error = np.sqrt((ours.var() + theirs.var()) / seeds)
            assert abs(ours.mean() - theirs.mean()) < 4 * error, f"{name} ends far from tabpg"
            names.append(name)
            peers.append(peer)
    at_end = partial(train, record_every=updates)
    end, every, *others = best_times([at_end, train, *peers], REPEATS, PATIENCE)
    rivals = list(zip(others, names, strict=True))
    fastest = min(rivals[: len(rivals) // 2]), min(rivals)

    millions = updates * seeds * BATCH * HORIZON / 1e6
    for label, seconds, targets in ("only the end", end, (4, 6)), ("every update", every, (2, 3)):
        pace = f"{millions / seconds:.0f} million steps/s; JAX finds no J"
        for (peer_seconds, name), target in zip(fastest, targets, strict=True):
            yield Row(f"train, exact J at {label}", seconds, name, peer_seconds, target, pace)
    two, one = best_times([partial(at_end, threads=count) for count in (2, 1)], REPEATS)
    yield Row("train on two threads", two, "one thread", one, 1.8)

    def using(estimator: object) -> Callable:
        settings = {"seeds": seeds, "record_every": updates}
        return partial(tabpg.train, mdp, policy, estimator, updates, BATCH, RATE, **settings)

    assert np.allclose(using(rewards_to_go)().J[:, -1], ours), "the function ends elsewhere"
    estimators = "reinforce", "gae", "ppo", rewards_to_go
    plain, gae, ppo, own = best_times([using(each) for each in estimators], 9)
    yield Row("train with gae", gae, "built-in reinforce", plain)
    yield Row("train with ppo", ppo, "built-in reinforce", plain)
    yield Row("train with a NumPy function", own, "built-in reinforce", plain, 0.15)

    network = partial(tabpg.train, mdp, perceptron(*work.theta.shape), "reinforce", updates, BATCH)
    run = partial(network, RATE, seeds=seeds, record_every=updates)
    slower, plain = best_times([run, at_end], 6)
    yield Row("train a JAX network with 16 hidden units", slower, "a table", plain)


def perceptron(states: int, actions: int) -> tabpg.Network:
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.3, shape) for shape in [(states, 16), (16, actions)]]
    return tabpg.Network(lambda w, x: jnp.tanh(x @ w[0]) @ w[1], np.eye(states), weights)


def rewards_to_go(batch: tabpg.Batch) -> np.ndarray:
    returns = batch.rewards
    for t in reversed(range(returns.shape[1] - 1)):
        returns[:, t] += batch.gamma * returns[:, t + 1]
    return returns


def jax_train(
    episodes: Callable, work: Workload, updates: int, seeds: int, together: int
) -> Callable:
    """Each seed's last theta. Seeds are vectorised `together` at a time, which may suit a cache."""

    def update(theta, key):
        pi = jax.nn.softmax(theta)
        return theta + RATE / BATCH * jax_score_sum(pi, *episodes(pi, key, BATCH)), None

    def one_seed(key):
        return jax.lax.scan(update, jnp.asarray(work.theta), jax.random.split(key, updates))[0]

    run = jax.jit(lambda keys: jax.lax.map(one_seed, keys, batch_size=together))
    return lambda: np.asarray(run(jax.random.split(jax.random.key(0), seeds)))
