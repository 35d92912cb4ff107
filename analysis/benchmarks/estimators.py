"""`spsa` against JAX, `enac` against NumPy, and every estimator's rate against `reinforce`'s."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import tabpg
from analysis.benchmarks._timing import Row, best_time, best_times
from analysis.benchmarks._workloads import Workload, garnet
from tabpg.estimators.specs import parse
from tabpg.verbs.problems import problem_for
from tabpg.verbs.routing import job_for

GAMMA, HORIZON, STEP = 0.99, 100, 0.1
LINEAR_IN_STEPS = (
    *("total-return", "q-critic", "actor-critic", "gae", "all-actions", "gpomdp"),
    *("reinforce:stop=geometric", "reinforce:behaviour=uniform", "rloo", "dr-grpo", "grpo"),
    *("compatible", "natural", "finite-difference", "spsa", "response-surface"),
    *("weak-derivative", "weak-derivative:splits=all", "model-based"),
)
# Each of these solves a dense regression, whose work is cubic in the parameters.
CUBIC = "enac", "finite-difference:design=random"


def rows(quick: bool) -> Iterator[Row]:
    yield from rate_rows(quick)
    for states in (100,) if quick else (10, 100, 1000):
        yield spsa_row(states, 2**11 if quick else 2**16)
    yield enac_row(10 if quick else 100, n=16)


def enac_row(states: int, n: int) -> Row:
    """NumPy is given the regressions ready-made. JAX's batched `lstsq` is slower."""
    work = garnet(states)
    mdp, policy = work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)
    batch = 12 * states
    ours = partial(tabpg.sample, mdp, policy, tabpg.ENAC(batch), n)
    designs, returns = _episodic_regressions(work, tabpg.rollout(mdp, policy, n * batch), n)

    def fit() -> list[np.ndarray]:
        pairs = zip(designs, returns, strict=True)
        return [np.linalg.lstsq(X, y, rcond=1e-10)[0] for X, y in pairs]

    np.testing.assert_allclose(np.mean(fit(), axis=0), ours().mean.ravel(), atol=1e-7)
    name = f"enac, {states} states, {n} fits to {batch:,} episodes each"
    return Row(name, best_time(ours), "NumPy lstsq", best_time(fit, 3), 2, "the peer only fits")


def _episodic_regressions(work: Workload, episodes: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Each episode's Σ γᵗψ and return in `n` batches, less the batch's means for the intercept."""
    pi = np.exp(work.theta) / np.exp(work.theta).sum(axis=1, keepdims=True)
    discounts, count = GAMMA ** np.arange(HORIZON), len(episodes.rewards)
    taken = np.zeros((count, *pi.shape))
    np.add.at(taken, (np.arange(count)[:, None], episodes.states, episodes.actions), discounts)
    designs = (taken - pi * taken.sum(axis=2, keepdims=True)).reshape(n, -1, pi.size)
    returns = (episodes.rewards @ discounts).reshape(n, -1)
    return designs - designs.mean(axis=1)[:, None], returns - returns.mean(axis=1)[:, None]


def spsa_row(states: int, n: int) -> Row:
    work = garnet(states)
    mdp, policy = work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)
    ours = partial(tabpg.sample, mdp, policy, tabpg.SPSA(STEP), n)
    peers = {chunk: jax_spsa(work, n, chunk) for chunk in (256, 2048)}
    _require_agreement(ours(), peers[256]())
    seconds, *others = best_times([ours, *peers.values()], 9)
    peer_seconds, chunk = min(zip(others, peers, strict=True))
    return Row(
        f"spsa, {states:,} states, mean and variance of {n:,} estimates",
        seconds,
        f"JAX jit, vmap and scan, in chunks of {chunk:,}",
        peer_seconds,
        3,
        f"{2 * HORIZON * n / seconds / 1e6:.0f} million steps/s",
    )


def rate_rows(quick: bool) -> Iterator[Row]:
    """Times are for a million environment steps, with the variance, on one model."""
    work, budget = garnet(100), 1e6 if quick else 5e7
    mdp, policy = work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)
    tabular, average = (mdp, policy), (work.model(average=True), policy)
    lq = tabpg.LQ([[1, 0.1], [0, 1]], [[0], [0.1]], np.eye(2), [[1]], **_LQ_OPTIONS)
    for spec in (*LINEAR_IN_STEPS, *CUBIC):
        own = peer = tabular
        if spec == "gpomdp":
            own = average
        elif spec == "model-based":
            own, peer = (lq, tabpg.Deterministic([[1, 2]])), (lq, tabpg.Gaussian([[1, 2]], 0.5))
        seconds = _per_million_steps(*own, spec, budget)
        yield Row(
            f"{spec}, a million steps",
            seconds,
            "reinforce",
            _per_million_steps(*peer, "reinforce", budget),
            None if spec in CUBIC else 0.2,
            f"{1 / seconds:.3g} million steps/s",
        )


_LQ_OPTIONS: dict[str, Any] = {"start": np.eye(2), "noise": 0.01 * np.eye(2), "horizon": HORIZON}


def _per_million_steps(mdp: Any, policy: Any, spec: str, budget: float) -> float:
    n = max(int(budget / job_for(problem_for(mdp, policy), parse(spec)).cost), 2)
    run = partial(tabpg.sample, mdp, policy, spec, n)
    return best_time(run, 3, 1.0) / run().steps * 1e6


def jax_spsa(work: Workload, n: int, chunk: int) -> Callable[[], np.ndarray]:
    """The mean and mean square of `n` estimates with common random numbers.

    Signs come 32 to a random word, the two episodes share their uniforms, and only the visited
    rows are perturbed, by factors that were exponentiated once.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    states, actions = work.theta.shape
    successor, reward = jnp.asarray(work.successor, jnp.int32), jnp.asarray(work.reward)
    next_cdf = jnp.cumsum(work.probability, -1)[..., :-1]
    start_cdf, discounts = jnp.cumsum(work.start)[:-1], GAMMA ** jnp.arange(HORIZON)
    size = states * actions

    def draws(key: Any) -> tuple[Any, Any]:
        sign_key, path_key = jax.random.split(key)
        words = jax.random.bits(sign_key, (-(-size // 32), 1), jnp.uint32)
        bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
        ups = bits.ravel()[:size].reshape(states, actions).astype(bool)
        return ups, jax.random.uniform(path_key, (HORIZON + 1, 2), jnp.float32)

    def episode(raised: Any, lowered: Any, ups: Any, uniforms: Any) -> Any:
        def step(carry: Any, given: Any) -> Any:
            (state, total), (uniform, discount) = carry, given
            weights = jnp.where(ups[state], raised[state], lowered[state])
            sums = list(accumulate(weights[a] for a in range(actions)))
            action = sum((uniform[0] * sums[-1] >= s).astype(jnp.int32) for s in sums[:-1])
            branch = jnp.sum(uniform[1] >= next_cdf[state, action], dtype=jnp.int32)
            paid = total + discount * reward[state, action]
            return (successor[state, action, branch], paid), None

        first = jnp.searchsorted(start_cdf, uniforms[0, 0], side="right").astype(jnp.int32)
        return jax.lax.scan(step, (first, 0.0), (uniforms[1:], discounts))[0][1]

    @jax.jit
    def run(theta: Any, key: Any) -> Any:
        high, low = jnp.exp(theta + STEP), jnp.exp(theta - STEP)
        returns = jax.vmap(episode, (None, None, 0, 0))

        def add_chunk(sums: Any, chunk_key: Any) -> Any:
            ups, uniforms = jax.vmap(draws)(jax.random.split(chunk_key, chunk))
            plus, minus = returns(high, low, ups, uniforms), returns(low, high, ups, uniforms)
            slopes = (plus - minus) / (2 * STEP)
            total = jnp.where(ups, slopes[:, None, None], -slopes[:, None, None]).sum(0)
            return sums.at[0].add(total).at[1].add(slopes @ slopes), None

        keys = jax.random.split(key, n // chunk)
        return jax.lax.scan(add_chunk, jnp.zeros((2, states, actions)), keys)[0] / n

    return lambda: np.asarray(run(work.theta, jax.random.key(0)))


def _require_agreement(ours: Any, theirs: np.ndarray) -> None:
    """The same means within sampling error, and the same variance, so both couple alike."""
    mean, squares = theirs
    errors = abs(ours.mean - mean).max() / (2**0.5 * ours.stderr.max())
    ratio = (squares - mean**2).sum() / ours.variance.sum()
    if errors > 6 or not 0.7 < ratio < 1.4:
        raise AssertionError(f"The peer differs: {errors:.3g} errors, variance ratio {ratio:.3g}.")
