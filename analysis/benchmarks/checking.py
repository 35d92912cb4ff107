"""How long a default check takes in a fresh process. No other tool does the same work."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from analysis.benchmarks._timing import Row, best_time

LIMIT_SECONDS = 2.0


def gae(b: Any, ends: str = "terminated") -> Any:
    delta = b.rewards + b.gamma * b.next_values * ~b[ends] - b.values
    for t in reversed(range(delta.shape[1] - 1)):
        delta[:, t] += b.gamma * b.lam * ~b.done[:, t] * delta[:, t + 1]
    return delta


def whitened(b: Any) -> Any:
    weights = gae(b)
    return (weights - weights[b.mask].mean()) / (weights[b.mask].std() + 1e-8)


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "correct": gae,
    "one fault": lambda b: gae(b, "done"),
    "couples its batch": whitened,
    "unexplained": lambda b: np.tanh(whitened(b)),
}


def rows(quick: bool) -> Iterator[Row]:
    for name in ("unexplained",) if quick else FUNCTIONS:
        script = (
            "import tabpg; from analysis.benchmarks.checking import FUNCTIONS; "
            f"tabpg.check_advantages(FUNCTIONS[{name!r}])"
        )
        command = [sys.executable, "-c", script]
        seconds = best_time(lambda run=command: subprocess.run(run, check=True), 3)
        yield Row(
            f"default check in a fresh process: {name}", seconds, "its limit", LIMIT_SECONDS, 1
        )
