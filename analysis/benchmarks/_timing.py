"""Timing, and the row that every benchmark reports."""

import time
from collections.abc import Callable
from typing import NamedTuple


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
    run()
    times: list[float] = []
    while len(times) < repeats and sum(times) < patience:
        begin = time.perf_counter()
        run()
        times.append(time.perf_counter() - begin)
    return min(times)
