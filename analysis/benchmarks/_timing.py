"""Timing, and the row that every benchmark reports."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

# The first call of a turn finds the caches filled by another's work.
_CALLS_PER_TURN = 3


class Row(NamedTuple):
    """Seconds for the same work. The ratio is how many times faster tabpg is than the peer."""

    work: str
    seconds: float
    peer: str
    peer_seconds: float
    target: float | None = None
    detail: str = ""

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


def best_time(run: Callable[[], object], repeats: int = 5, patience: float = 3.0) -> float:
    """The least of several timings after a warm-up call. Slow work is repeated less often."""
    return best_times([run], repeats, patience)[0]


def best_times(
    runs: Sequence[Callable[[], object]], repeats: int = 5, patience: float = 3.0
) -> list[float]:
    """`best_time` for each. They take turns, so that a slow spell of the machine favours none."""
    for run in runs:
        run()
    times: list[list[float]] = [[] for _ in runs]
    spent = [0.0] * len(runs)
    for _ in range(0, repeats, _CALLS_PER_TURN):
        for index, (run, own) in enumerate(zip(runs, times, strict=True)):
            for _ in range(_CALLS_PER_TURN):
                if len(own) < repeats and spent[index] < patience:
                    begin = time.perf_counter()
                    run()
                    own.append(time.perf_counter() - begin)
                    spent[index] += own[-1]
    return [min(own) for own in times]
