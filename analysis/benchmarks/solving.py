"""`solve`, `landscape` and `optimal`, each against the fastest peer that gets the right answer.

Both sides start from a model that is already built, and from theta. tabpg's answer is the
reference, since it comes with an error bound; a row is printed only if some peer agrees with it.
"""

import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp
import scipy.sparse.linalg as spla
from scipy.special import softmax

import tabpg
from analysis.benchmarks._timing import Row, best_time
from analysis.benchmarks._workloads import Workload, garnet, grid

GAMMA = 0.99
AGREEMENT = 1e-8
# A peer is stopped at this multiple of the best peer's time, plus seconds for a first call's costs.
FAR_BEHIND, GRACE = 1.5, 1.0
Run = Callable[[], np.ndarray]


class _FarBehind(Exception):
    pass


def rows(quick: bool) -> Iterator[Row]:
    """In each row, the peer that is likeliest to win goes first."""
    yield from autodiff_rows(20 if quick else 1000)
    for states in (200,) if quick else (200, 2000, 100_000, 1_000_000):
        # A factorisation can't be stopped, and on random links its cost grows with S³.
        methods = ["bicgstab", "gmres", *(["dense LU", "splu"] if states <= 2000 else [])]
        yield gradient_row(f"Garnet, {states:,} states", garnet(states), methods)
    for side in (15,) if quick else (50, 300, 1000):
        yield gradient_row(f"{side}×{side} grid", grid(side), ["splu", "bicgstab", "gmres"])
    for states in (200,) if quick else (1000, 100_000):
        yield optimal_row(f"Garnet, {states:,} states", garnet(states), states <= 1000)
    for side in (15,) if quick else (32, 316):
        yield optimal_row(f"{side}×{side} grid", grid(side), True)


def race(work: str, ours: Run, peers: Mapping[str, Run], target: float) -> Row:
    """Time `ours` and the peers whose answer agrees with it, but stop one that falls far behind."""
    times: dict[str, float] = {}
    truth, notes = ours(), []
    for name, peer in peers.items():
        limit = GRACE + FAR_BEHIND * min(times.values()) if times else 0
        try:
            with _time_limit(limit):
                answer, seconds = _timed(peer)
        except _FarBehind:
            notes.append(f"{name} stopped after {limit:.1f} s")
            continue
        if abs(answer - truth).max() <= AGREEMENT * abs(truth).max():
            times[name] = min(seconds, _warm_time(peer))
        else:
            notes.append(f"wrong answer from {name}")
    if not times:
        raise RuntimeError(f"No peer agrees with tabpg on {work}.")
    fastest = min(times, key=times.__getitem__)
    return Row(work, _warm_time(ours), fastest, times[fastest], target, "; ".join(notes))


def _timed(run: Run) -> tuple[np.ndarray, float]:
    begin = time.perf_counter()
    return run(), time.perf_counter() - begin


def _warm_time(run: Run) -> float:
    """The best time of work that has run before. If it takes seconds, it runs just once more."""
    seconds = _timed(run)[1]
    return seconds if seconds > 2 else min(seconds, best_time(run, repeats=5000, patience=0.5))


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_FarBehind` at Python's next step after `seconds`. 0 means no limit."""

    def stop(*_: object) -> None:
        raise _FarBehind

    handler = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def autodiff_rows(points: int) -> Iterator[Row]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    work = garnet(16)
    mdp, policy = work.model(gamma=GAMMA), tabpg.Softmax(work.theta)
    P = jnp.asarray(work.matrix().toarray().reshape(16, -1, 16))

    def objective(theta: jax.Array) -> jax.Array:
        pi = jax.nn.softmax(theta)
        system = jnp.eye(16) - GAMMA * jnp.einsum("sa,sat->st", pi, P)
        return work.start @ jnp.linalg.solve(system, (pi * work.reward).sum(axis=1))

    one, many = jax.jit(jax.grad(objective)), jax.jit(jax.vmap(jax.grad(objective)))
    thetas = np.random.default_rng(0).normal(size=(points, *work.theta.shape))
    yield race(
        "solve, 16 states",
        lambda: tabpg.solve(mdp, policy).gradient,
        {"JAX": lambda: np.asarray(one(work.theta))},
        target=1,
    )
    yield race(
        f"landscape, 16 states, {points:,} points",
        lambda: tabpg.landscape(mdp, policy, thetas).gradient,
        {"JAX": lambda: np.asarray(many(thetas))},
        target=2,
    )


def gradient_row(name: str, work: Workload, methods: list[str]) -> Row:
    mdp, policy = work.model(gamma=GAMMA), tabpg.Softmax(work.theta)
    peers = {f"SciPy {method}": scipy_gradient(work, method) for method in methods}
    return race(f"solve, {name}", lambda: tabpg.solve(mdp, policy).gradient, peers, target=2)


def scipy_gradient(work: Workload, method: str) -> Run:
    (states, actions), P, start = work.reward.shape, work.matrix(), work.start
    P.sum_duplicates()
    P = sp.csr_array((P.data, P.indices.astype(np.int32), P.indptr.astype(np.int32)), P.shape)
    cube = P.toarray().reshape(states, actions, states) if method == "dense LU" else None
    pairs = np.arange(states * actions + 1, dtype=np.int32)
    # From zero, BiCGSTAB breaks down on the transposed system.
    guess = np.random.default_rng(0).random(states)

    def run() -> np.ndarray:
        pi = softmax(work.theta, axis=1)
        rewards = np.einsum("sa,sa->s", pi, work.reward)
        if cube is not None:
            lu = scipy.linalg.lu_factor(np.eye(states) - GAMMA * (pi[:, None] @ cube)[:, 0])
            V, rho = scipy.linalg.lu_solve(lu, rewards), scipy.linalg.lu_solve(lu, start, trans=1)
        else:
            choice = sp.csr_array((GAMMA * pi.ravel(), pairs[:-1], pairs[::actions]))
            system = sp.eye_array(states, format="csr") - choice @ P
            if method == "splu":
                factors = spla.splu(system.tocsc(), permc_spec="MMD_AT_PLUS_A")
                V, rho = factors.solve(rewards), factors.solve(start, "T")
            else:
                iterate = partial(getattr(spla, method), rtol=1e-12, maxiter=2000)
                V, rho = (
                    iterate(system, rewards, guess)[0],
                    iterate(system.T, start, guess / states)[0],
                )
        Q = work.reward + GAMMA * (P @ V).reshape(states, actions)
        return rho[:, None] * pi * (Q - V[:, None])

    return run


def optimal_row(name: str, work: Workload, factorable: bool) -> Row:
    """QuantEcon is asked for the accuracy that `optimal` guarantees: 1e-10 of the values."""
    from quantecon.markov import DiscreteDP

    mdp = work.model(gamma=GAMMA)
    states, actions = np.divmod(np.arange(work.reward.size), work.reward.shape[1])
    peer = DiscreteDP(work.reward.ravel(), sp.csr_matrix(work.matrix()), GAMMA, states, actions)
    epsilon = 1e-10 * abs(tabpg.optimal(mdp).V).min()

    def run(method: str, sweeps: int) -> np.ndarray:
        return peer.solve(method, epsilon=epsilon, max_iter=10_000, k=sweeps).v

    peers = {f"QuantEcon modified PI, k = {k}": partial(run, "mpi", k) for k in (10, 20, 80)}
    if factorable:
        peers["QuantEcon PI"] = partial(run, "pi", 0)
    return race(f"optimal, {name}", lambda: tabpg.optimal(mdp).V, peers, target=2)
