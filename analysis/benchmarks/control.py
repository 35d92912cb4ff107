"""Sampling a linear-quadratic model, against the same work in JAX."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tabpg
from analysis.benchmarks._timing import Row, best_times

HORIZON, STD = 100, 0.5
# The peer gets whichever of these is fastest: episodes per chunk, and the normals' precision.
CHUNKS, PRECISIONS = (256, 2048), ("float32", "float64")


def systems() -> Iterator[tuple[str, Any, np.ndarray]]:
    options = {"gamma": 0.95, "noise": 0.01, "horizon": HORIZON}
    yield "scalar", tabpg.LQ(0.7, 1, 1, 1, **options), np.array([[0.2]])
    plane = tabpg.LQ([[1, 0.1], [0, 1]], [0, 0.1], 1, 0.1, **options)
    yield "double integrator", plane, np.array([[1.0, 2.0]])
    rng = np.random.default_rng(0)
    A, B, root = rng.normal(0, 0.2, (8, 8)), rng.normal(0, 0.3, (8, 3)), rng.normal(0, 0.3, (8, 8))
    dense = tabpg.LQ(A, B, root @ root.T, 1, **options)
    yield "8 states, 3 actions", dense, rng.normal(0, 0.1, (3, 8))


def jax_reinforce(
    lq: Any, gain: np.ndarray, episodes: int, chunk: int, precision: str
) -> Callable[[], np.ndarray]:
    """REINFORCE's mean and mean square, by jit, vmap and scan.

    It sums γᵗ r times the scores so far, so it needs no second pass and keeps no trajectory.
    """
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    n, m = lq.B.shape
    start, noise = np.linalg.cholesky(lq.start), np.linalg.cholesky(lq.noise)
    discounts = lq.gamma ** np.arange(lq.horizon)

    def times(matrix: Any, vector: Any) -> Any:
        """XLA fuses a small product that is written out, but not a call to its matrix routine."""
        return matrix @ vector if n > 2 else sum(matrix[:, j] * x for j, x in enumerate(vector))

    def step(gain: Any, discount: Any, carry: Any, normals: Any) -> Any:
        x, scores, estimate = carry
        explore, shock = normals[:m], normals[m:]
        u = STD * explore - times(gain, x)
        reward = -(x * times(lq.Q, x)).sum() - (u * times(lq.R, u)).sum()
        scores += jnp.append(-jnp.outer(explore, x), (explore**2 - 1).sum()) / STD
        x = times(lq.A, x) + times(lq.B, u) + times(noise, shock)
        return x, scores, estimate + discount * reward * scores

    # Episodes lie along the last axis, so that they fill the vector registers.
    steps = jax.vmap(step, (None, None, -1, -1), -1)

    @jax.jit
    def run(gain: Any, key: Any) -> Any:
        def add_chunk(sums: Any, key: Any) -> Any:
            shape = (lq.horizon + 1, m + n, chunk)
            normals = jax.random.normal(key, shape, precision).astype(float)
            nothing = jnp.zeros((gain.size + 1, chunk))
            (*_, each), _ = jax.lax.scan(
                lambda carry, now: (steps(gain, now[0], carry, now[1]), None),
                (start @ normals[0, :n], nothing, nothing),
                (discounts, normals[1:]),
            )
            return sums + jnp.stack([each.sum(1), (each**2).sum(1)]), None

        keys = jax.random.split(key, episodes // chunk)
        return jax.lax.scan(add_chunk, jnp.zeros((2, gain.size + 1)), keys)[0] / episodes

    return lambda: np.asarray(run(gain, jax.random.key(0)))


def rows(quick: bool) -> Iterator[Row]:
    for name, lq, gain in systems():
        yield _row(name, lq, gain, 2048 if quick else 2**17 // len(lq.A))


def _row(name: str, lq: Any, gain: np.ndarray, episodes: int) -> Row:
    policy = tabpg.Gaussian(gain, STD)
    peers = {
        (chunk, precision): jax_reinforce(lq, gain, episodes, chunk, precision)
        for chunk in CHUNKS
        for precision in PRECISIONS
    }
    ours = partial(tabpg.sample, lq, policy, "reinforce", n=episodes)
    seconds, *others = best_times([ours, *peers.values()], 9)
    timings = dict(zip(peers, others, strict=True))
    chunk, precision = min(timings, key=timings.__getitem__)
    mean, square = peers[chunk, precision]()
    errors = (mean - tabpg.solve(lq, policy).gradient) / np.sqrt((square - mean**2) / episodes)
    if abs(errors).max() > 5:
        raise RuntimeError(f"The peer misses the true gradient on {name}, so it is no peer.")
    return Row(
        f"linear-quadratic reinforce, {name}",
        seconds,
        "JAX vmap/scan",
        timings[chunk, precision],
        3,
        f"{episodes * HORIZON / seconds / 1e6:.0f} million steps/s; {precision} normals in JAX",
    )
