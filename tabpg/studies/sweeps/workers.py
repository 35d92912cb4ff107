"""Running cells here, on threads or on an executor, and stopping them when the caller leaves."""

import atexit
import os
import secrets
import tempfile
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

import scipy.linalg  # noqa: F401  (Its BLAS can be limited only once it is loaded.)
from threadpoolctl import threadpool_limits

import tabpg
from tabpg.errors import TabpgError
from tabpg.studies.sweeps.cells import Cell, CellResult
from tabpg.threads import thread_count

_IN_FLIGHT = 512

Finished = tuple[Cell, CellResult]


class _Stopped(BaseException):
    """Ends a cell that nobody waits for. Like Ctrl-C, it passes through `except Exception`."""


class _Caller:
    """What a worker knows of the sweep that sent it a cell.

    The signal to stop is a file, as that reaches this machine's other processes as well as its
    threads. A cell looks for it whenever it reports progress.
    """

    def __init__(self) -> None:
        self.process, self.version = os.getpid(), tabpg.__version__
        self._stop_file = Path(tempfile.gettempdir(), f"tabpg-stop-{secrets.token_hex(8)}")

    def stop(self) -> None:
        self._stop_file.touch()
        # Python waits for its pools before it runs this.
        atexit.register(self._stop_file.unlink, missing_ok=True)

    def check(self, label: str = "", share: float = 0.0) -> None:
        if os.path.exists(self._stop_file):
            raise _Stopped


def run_cells(
    cells: Sequence[Cell], executor: Executor | None, threads: int | None
) -> Generator[Finished, None, None]:
    """Each cell with its result, in the order in which they finish."""
    cores = thread_count(threads)
    with ExitStack() as stack:
        # Threaded BLAS is slower inside workers, and would make the last bits vary.
        stack.enter_context(threadpool_limits(1, "blas"))
        if executor is not None:
            yield from _submitted(iter(cells), executor, 1 if threads is None else cores)
        elif min(cores, len(cells)) > 1 and all(cell.setup.thread_safe for cell in cells):
            workers = min(cores, len(cells))
            pool = ThreadPoolExecutor(workers)
            stack.callback(pool.shutdown, wait=False)
            yield from _submitted(iter(cells), pool, cores // workers)
        else:
            yield from ((cell, cell.run(cores)) for cell in cells)


def _submitted(cells: Iterator[Cell], executor: Executor, threads: int) -> Iterator[Finished]:
    caller = _Caller()
    running: dict[Future[CellResult], Cell] = {}
    # Unlike `wait`, a callback also hears of futures that the executor cancels.
    finished: SimpleQueue[Future[CellResult]] = SimpleQueue()
    try:
        while True:
            for cell in islice(cells, _IN_FLIGHT - len(running)):
                future = _submit(executor, cell, threads, caller)
                running[future] = cell
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            cell = running.pop(future)
            if future.cancelled():
                yield cell, cell.failure(CancelledError("The executor dropped it. Run it again."))
            elif lost := future.exception():
                yield cell, cell.failure(lost)
            else:
                yield cell, future.result()
    except BaseException:
        caller.stop()
        for future in running:
            future.cancel()
        raise


def _submit(executor: Executor, cell: Cell, threads: int, caller: _Caller) -> Future[CellResult]:
    """An executor that has lost its workers refuses more cells, each in its own way."""
    try:
        return executor.submit(_work, cell, threads, caller)
    except Exception as refusal:
        failed: Future[CellResult] = Future()
        failed.set_exception(refusal)
        return failed


def _work(cell: Cell, threads: int, caller: _Caller) -> CellResult:
    if caller.version != tabpg.__version__:
        raise TabpgError(f"A worker has tabpg {tabpg.__version__}. Install {caller.version} there.")
    if os.getpid() != caller.process:
        _limit_blas()
    try:
        caller.check()
        return cell.run(threads, caller.check)
    except _Stopped as stopped:
        return cell.failure(stopped)


@cache
def _limit_blas() -> None:
    threadpool_limits(1, "blas")
