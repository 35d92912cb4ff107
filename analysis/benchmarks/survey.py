"""The tabular functions under each policy class and objective, and the commands on a model.

The models have another shape and seed than those on which the kernels were tuned.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import tabpg
from analysis.benchmarks._timing import best_time, duration
from analysis.benchmarks._workloads import Workload, garnet
from analysis.benchmarks.commands import run

ACTIONS, BRANCHES, SEED = 3, 7, 9
# Work that is quadratic in the states, or worse, is timed only up to this many.
MOST_QUADRATIC = 1000
COMMANDS = (
    *("show model.npz", "solve model.npz", "compare model.npz", "report model.npz"),
    *("train model.npz --updates 20 --seeds 4", "sweep plan.toml --out {fresh}"),
)


def tables(quick: bool) -> Iterator[list[list[str]]]:
    sizes = (7,) if quick else (23, 370, 30_000)
    header = [f"{size:,} states" for size in sizes]
    columns = [function_times(size, quick) for size in sizes]
    rows = [[name, *(column.get(name, "") for column in columns)] for name in columns[0]]
    yield [["function", *header], *rows]
    lines = COMMANDS[: 1 if quick else None]
    times = [command_times(size, lines) for size in sizes]
    rows = [[f"`tabpg {line.split()[0]}`", *row] for line, *row in zip(lines, *times, strict=True)]
    yield [["command", *header], *rows]


def objectives(states: int) -> dict[str, dict]:
    return {
        "discounted": {"gamma": 0.97},
        "episodic": {"gamma": 1, "terminal": range(max(states // 30, 1))},
        "horizon": {"gamma": 1, "horizon": 40},
        "average": {"average": True},
    }


def policies(work: Workload, horizon: int | None) -> dict[str, object]:
    rng, states, pairs = np.random.default_rng(SEED), len(work.theta), work.theta.size
    sparse = sp.random_array((pairs, states), density=3 / states, rng=rng)
    found = {
        "Softmax": tabpg.Softmax(work.theta),
        "Gibbs": tabpg.Gibbs(rng.normal(size=(states, ACTIONS, 12)), rng.normal(0, 0.2, 12)),
        "sparse Gibbs": tabpg.Gibbs(sparse, np.zeros(states)),
        "Direct": tabpg.Direct(rng.dirichlet(np.full(ACTIONS, 5), states)),
    }
    if states <= MOST_QUADRATIC:
        distance = abs(np.subtract.outer(np.arange(states), np.arange(states)))
        found["Kernel"] = tabpg.Kernel(np.exp(-distance / 2), work.theta / 3)
    if horizon:
        found["per-step Softmax"] = tabpg.Softmax(rng.normal(size=(horizon, states, ACTIONS)))
    return found


def calls(mdp: tabpg.MDP, policy: object) -> dict[str, Callable[[], object]]:
    case = mdp, policy, "gpomdp" if mdp.average else "reinforce:baseline=value"
    found = {
        "`solve`": lambda: tabpg.solve(mdp, policy).gradient,
        "natural gradient": lambda: tabpg.solve(mdp, policy).natural_gradient,
        "Hessian product": lambda: tabpg.solve(mdp, policy).hessian_product(policy.theta),
        "`landscape`, 5 points": partial(tabpg.landscape, mdp, policy, [policy.theta] * 5),
        "`moments`, mean": partial(tabpg.moments, *case),
        "`sample`, n = 20,000": partial(tabpg.sample, *case, n=20_000),
        "`rollout`, n = 1,000": lambda: tabpg.rollout(mdp, policy, n=1000).rewards,
        "`train`, 10 updates, 2 seeds": partial(tabpg.train, *case, 10, rate=1e-4, seeds=2),
    }
    if mdp.n_states <= MOST_QUADRATIC and not mdp.average:
        found["`moments`, variance"] = lambda: tabpg.moments(*case).variance
        found["`best_baseline`"] = partial(tabpg.best_baseline, mdp, policy)
    if mdp.n_states <= MOST_QUADRATIC / 10 and not mdp.average:
        found["`best_lambda`"] = partial(tabpg.best_lambda, mdp, policy, 0.0, 16)
    return found


def function_times(states: int, quick: bool) -> dict[str, str]:
    """The median and the slowest of the cases in which each function has an answer."""
    work, times = garnet(states, ACTIONS, BRANCHES, SEED), {}
    for objective, options in list(objectives(states).items())[: 1 if quick else None]:
        mdp = work.model(**options)
        cases = [("`optimal`", objective, partial(tabpg.optimal, mdp))] + [
            (name, f"{kind}, {objective}", call)
            for kind, policy in policies(work, mdp.horizon).items()
            for name, call in calls(mdp, policy).items()
        ]
        for name, case, call in cases:
            with suppress(tabpg.NeverEndsError, tabpg.ConvergenceError):
                times.setdefault(name, []).append((best_time(call, 3, patience=0.1), case))
    return {
        name: f"{duration(np.median([seconds for seconds, _ in found]))}; "
        f"{duration(max(found)[0])} ({max(found)[1]})"
        for name, found in times.items()
        if found
    }


def command_times(states: int, lines: tuple[str, ...]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        tabpg.save(garnet(states, ACTIONS, BRANCHES, SEED).model(gamma=0.97), "model.npz")
        Path("plan.toml").write_text('models = ["model.npz"]\nestimators = ["reinforce", "gae"]\n')

        def once(line: str) -> None:
            run(line.format(fresh=Path(tempfile.mkdtemp(dir=".")).name))

        return [duration(best_time(partial(once, line), repeats=1)) for line in lines]
