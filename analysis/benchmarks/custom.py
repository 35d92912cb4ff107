"""A user's NumPy estimator beside the bare function, and group estimators beside `reinforce`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tabpg
from analysis.benchmarks._timing import Row, best_time
from analysis.benchmarks._workloads import garnet

# A user's function must run through `sample` at this many steps per second.
CUSTOM_RATE = 20e6


def returns_by_sums(batch: Any) -> np.ndarray:
    discounts = batch.gamma ** np.arange(batch.rewards.shape[1])
    return (batch.rewards * discounts)[:, ::-1].cumsum(axis=1)[:, ::-1] / discounts


def gae_by_loop(batch: Any) -> np.ndarray:
    deltas = batch.rewards + batch.gamma * ~batch.terminated * batch.next_values - batch.values
    decays = batch.gamma * batch.lam * ~batch.done
    for t in reversed(range(deltas.shape[1] - 1)):
        deltas[:, t] = deltas[:, t] + decays[:, t] * deltas[:, t + 1]
    return deltas


def rows(quick: bool) -> Iterator[Row]:
    steps = 2_000_000 if quick else 20_000_000
    workload = garnet(100)
    even = workload.model(gamma=0.99, horizon=100)
    uneven = workload.model(gamma=0.99, terminal=range(4))
    policy = tabpg.Softmax(workload.theta)
    for label, mdp in ("100 steps", even), ("uneven episodes", uneven):
        for function in returns_by_sums, gae_by_loop:
            yield _custom_row(label, mdp, policy, function, steps)

    features = np.random.default_rng(0).normal(size=(100, 4, 16))
    tasks = {
        "softmax": (even, policy),
        "Gibbs": (even, tabpg.Gibbs(features, np.zeros(16))),
        "token tree": (tabpg.token_tree(8, 3, 5), None),
    }
    for label, (mdp, chosen) in tasks.items():
        plain = _seconds_per_step(mdp, chosen, "reinforce", steps)
        for spec in "rloo", "grpo":
            own = _seconds_per_step(mdp, chosen, spec, steps)
            work = f"{spec}, {label}, {steps:,} steps"
            yield Row(work, own * steps, "reinforce", plain * steps, 0.2, _rate(own))


def _custom_row(label: str, mdp: Any, policy: Any, function: Callable[..., Any], steps: int) -> Row:
    """The bare function is given a batch that is already built, and nothing is done with it."""
    batch = tabpg.rollout(mdp, policy, n=2048)
    bare = best_time(lambda: function(batch)) / batch.mask.sum()
    own = _seconds_per_step(mdp, policy, function, steps)
    work = f"sample with {function.__name__}, {label}, {steps:,} steps"
    detail = f"{_rate(own)}; the bare function takes {bare / own:.0%} of that time"
    return Row(work, own * steps, "the time allowed", steps / CUSTOM_RATE, 1, detail)


def _seconds_per_step(mdp: Any, policy: Any, estimator: Any, steps: int) -> float:
    n = 1000 * steps // tabpg.sample(mdp, policy, estimator, n=1000).steps
    taken = tabpg.sample(mdp, policy, estimator, n=n).steps
    return best_time(lambda: tabpg.sample(mdp, policy, estimator, n=n), repeats=3) / taken


def _rate(seconds: float) -> str:
    return f"{1e-6 / seconds:.0f} million steps/s"
