"""The command line, from start to exit, against the time that it is allowed."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from analysis.benchmarks._timing import Row, best_time

ALLOWED = {"--help": 0.3, "compare short-corridor": 3, "compare gym:Taxi-v4": 15}
FIRST_RUN = 20


def rows(quick: bool) -> Iterator[Row]:
    for line, allowed in list(ALLOWED.items())[: 2 if quick else None]:
        yield Row(f"tabpg {line}", best_time(partial(run, line)), "the time allowed", allowed, 1)
    if not quick:
        with tempfile.TemporaryDirectory() as empty:
            begin = time.perf_counter()
            run("compare short-corridor", NUMBA_CACHE_DIR=empty)
            seconds = time.perf_counter() - begin
        work = "tabpg compare short-corridor, first run"
        yield Row(work, seconds, "the time allowed", FIRST_RUN, 1, "compiling included")


def run(line: str, **environment: str) -> None:
    command = [sys.executable, "-m", "tabpg", *line.split()]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
