"""`sample`, set-up included, against JAX and plain Numba. Times are per million steps."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

import tabpg
from analysis.benchmarks import _sampling_peers as peers
from analysis.benchmarks._timing import Row, best_times
from analysis.benchmarks._workloads import garnet
from tabpg.estimators.step import Step

GAMMA, HORIZON = 0.99, 100
# JAX has spells at half its speed, which a few timings may not outlast.
REPEATS = 30


class Timed(NamedTuple):
    run: Callable[[], object]
    steps: int


def rows(quick: bool) -> Iterator[Row]:
    n = 2**12 if quick else 2**18
    for states in (16,) if quick else (16, 100, 10_000):
        work = garnet(states)
        mdp = work.model(gamma=GAMMA, horizon=HORIZON)
        jax = partial(peers.jax_sample, work, GAMMA, HORIZON)
        many, few = n // 8, n // 8 if states < 1000 else n // 256
        chunks = (128,) if quick else (128, 1024)
        narrow = chunks if states < 1000 else (8, 32)
        loop = "plain Numba", few, peers.numba_sample(work, GAMMA, HORIZON, few)
        for variance, count, sizes, targets in (
            (True, few, narrow, (5, 8)),
            (False, many, chunks, (7, 10)),
        ):
            usual = [
                ("JAX, vmap", count, jax(count, variance, size, walker=peers.jax_vmapped_episodes))
                for size in sizes
            ] + [loop] * variance
            tuned = [("JAX, tuned", count, jax(count, variance, size)) for size in sizes]
            name = f"sample, {'with variance' if variance else 'mean only'}, {states:,} states"
            fields = dict(zip(targets, (usual, tuned), strict=True))
            yield from race(name, mdp, tabpg.Softmax(work.theta), n, variance, fields)

        rng = np.random.default_rng(1)
        gibbs = rng.normal(size=(states, 4, 32)), rng.normal(0, 0.2, 32)
        rivals = [("JAX, tuned", many, jax(many, True, chunk, gibbs)) for chunk in chunks]
        work_name = f"sample, 32 dense features, {states:,} states"
        yield from race(work_name, mdp, tabpg.Gibbs(*gibbs), n, True, {4: rivals})

    work = garnet(100)
    fixed = work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)
    lake, two, one = paces(
        sampler(tabpg.load("gym:FrozenLake8x8-v1"), None, n=3 * n),
        sampler(*fixed, n=n, threads=2),
        sampler(*fixed, n=n, threads=1),
    )
    yield Row("sample, FrozenLake 8×8", lake, "fixed length, 100 states", two, 0.25)
    yield Row("sample on two threads", two, "one thread", one, 1.8)
    yield from shape_rows(n)


def shape_rows(n: int) -> Iterator[Row]:
    """Many actions, a `Kernel` policy and a user's recursion, each beside its simple case."""

    def tabular(states: int, actions: int = 4) -> tuple[tabpg.MDP, tabpg.Softmax]:
        work = garnet(states, actions)
        return work.model(gamma=GAMMA, horizon=HORIZON), tabpg.Softmax(work.theta)

    many, few = paces(*(sampler(*tabular(20, actions), n=n) for actions in (1500, 15)))
    yield Row("sample, with variance, 20 states and 1,500 actions", many, "15 actions", few, 0.2)
    for spec in ("reinforce", "all-actions"):
        many, few = paces(*(sampler(bandit(arms), None, spec, n=16 * n) for arms in (1500, 15)))
        yield Row(f"sample {spec}, a bandit of 1,500 arms", many, "15 arms", few, 0.2)

    mdp, table = tabular(100)
    places = np.linspace(0, 1, mdp.n_states)
    kernel = tabpg.Kernel(np.exp(-50 * (places[:, None] - places) ** 2), table.theta / 10)
    seconds = paces(sampler(mdp, kernel, n=n), sampler(mdp, table, n=n))
    yield Row("sample under a Kernel policy, 100 states", seconds[0], "a table", seconds[1], 0.3)
    own, built_in = paces(*(sampler(mdp, table, e, n=n) for e in (tabpg.Trace(cautious), "gae")))
    yield Row("sample with a Trace, 100 states", own, "gae", built_in, 0.7)


def bandit(arms: int) -> tabpg.MDP:
    rewards = np.random.default_rng(0).normal(size=(1, arms))
    return tabpg.MDP(np.ones((1, arms, 1)), rewards, horizon=1)


def cautious(step: Step) -> dict[str, np.ndarray]:
    return {"term": step.td_error, "decay": step.gamma * (1 - step.probability / 2)}


def sampler(
    mdp: object, policy: object, estimator: object = "reinforce", **options: object
) -> Timed:
    run = partial(tabpg.sample, mdp, policy, estimator, **options)
    return Timed(run, run().steps)


def paces(*rivals: Timed) -> list[float]:
    """Each one's seconds for a million steps."""
    times = best_times([rival.run for rival in rivals], REPEATS)
    return [seconds / rival.steps * 1e6 for seconds, rival in zip(times, rivals, strict=True)]


def race(
    work: str,
    mdp: object,
    policy: object,
    n: int,
    variance: bool,
    fields: dict[int, list[tuple[str, int, Callable]]],
) -> Iterator[Row]:
    """A row for each target, against the fastest of its rivals and of those of earlier targets.

    Each rival must first be seen to estimate the same gradient.
    """
    truth = tabpg.solve(mdp, policy).gradient
    spread = tabpg.sample(mdp, policy, n=n // 8).variance.sum()
    timed = [sampler(mdp, policy, n=n, variance=variance)]
    for name, episodes, run in chain(*fields.values()):
        distance = np.sqrt(((run()[0] - truth) ** 2).sum() / spread * episodes)
        assert distance < 3, f"{name} is {distance:.1f} standard errors from the truth"
        timed.append(Timed(run, episodes * HORIZON))
    found = iter(paces(*timed))
    seconds, so_far, rows = next(found), [], {}
    for target, rivals in fields.items():
        so_far += [(next(found), name) for name, _, _ in rivals]
        peer_seconds, peer = min(so_far)
        detail = f"{1 / seconds:.0f} million steps/s"
        rows[peer] = Row(work, seconds, peer, peer_seconds, target, detail)
    yield from rows.values()  # A peer that is the fastest for two targets keeps the higher.
