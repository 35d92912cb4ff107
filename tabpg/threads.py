"""Sharing work among threads: a stream of items, or many passes over the same rows."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Self, TypeVar

from tabpg.arrays import whole

MAX_THREADS = 1024

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count(threads: int | None = None) -> int:
    """The threads asked for, or one for each core that this process may use."""
    if threads is not None:
        return min(whole(threads, "threads"), MAX_THREADS)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Team:
    """Threads that each take a span of `size` rows, and stay until the `with` block ends.

    Starting threads anew would take as long as a pass over some 100,000 entries.
    """

    def __init__(self, size: int, threads: int) -> None:
        threads = max(threads, 1)
        self.spans = [(size * i // threads, size * (i + 1) // threads) for i in range(threads)]
        self._pool = ThreadPoolExecutor(threads - 1) if threads > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()

    def run(self, function: Callable[..., Result], *arguments: object) -> list[Result]:
        """`function(*arguments, begin, end)` for each span. The caller's thread takes the first."""
        if not self._pool:
            return [function(*arguments, *self.spans[0])]
        others = [self._pool.submit(function, *arguments, *span) for span in self.spans[1:]]
        return [function(*arguments, *self.spans[0]), *(other.result() for other in others)]


def map_in_order(
    function: Callable[[Item, Event], Result], items: Iterable[Item], threads: int
) -> Iterator[Result]:
    """`function(item, stop)` for each item, with only a few in flight so that memory stays flat.

    `stop` is set when the caller leaves early, as on Ctrl-C. The pool lives for this call alone,
    which makes it safe after a fork.
    """
    stop = Event()
    if threads == 1:
        yield from (function(item, stop) for item in items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item, stop))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        stop.set()
        pool.shutdown(wait=not pending, cancel_futures=True)
