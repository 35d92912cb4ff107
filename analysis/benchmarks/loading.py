"""Reading model files: speed against a bare pass over the same text, and growth with size."""

import csv
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tabpg
from analysis.benchmarks._timing import Row, best_time
from analysis.benchmarks._workloads import garnet

ROWS_PER_STATE = 20
POMDP_BYTES_PER_STATE = 750


def rows(quick: bool) -> Iterator[Row]:
    count, size = (20_000, 25_000) if quick else (1_000_000, 250_000)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for form, label, delimiter in (("ids", "{}", ","), ("names and ;", "cell {}", ";")):
            path = write_csv(folder / "model.csv", count, label, delimiter)
            yield Row(
                f"load a CSV of {count:,} rows, with {form}",
                best_time(lambda path=path: tabpg.load(path), repeats=3),
                "csv.reader, converting numbers",
                best_time(lambda path=path, mark=delimiter: bare_pass(path, mark), repeats=3),
                target=0.5,
            )
        path = write_pomdp(folder / "model.pomdp", size)
        yield Row(
            f"load a .pomdp of {path.stat().st_size / 1000:,.0f} kB",
            best_time(lambda: tabpg.load(path)),
            "the time allowed",
            1.0,
            target=1,
            detail=f"{len(tabpg.load(path).pairs):,} outcomes",
        )
        yield growth("CSV", lambda n: write_csv(folder / f"{n}.csv", n), count // 10)
        yield growth(".pomdp", lambda n: write_pomdp(folder / f"{n}.pomdp", n), size)


def growth(kind: str, write: Callable[[int], Path], size: int) -> Row:
    """A ratio of 1 is linear growth."""
    small, large = write(size), write(10 * size)
    return Row(
        f"load a {kind} of {large.stat().st_size / 1e6:.3g} MB",
        best_time(lambda: tabpg.load(large), repeats=3),
        "ten loads of a tenth the size",
        10 * best_time(lambda: tabpg.load(small)),
        detail=f"{peak_memory(large) / peak_memory(small):.1f} times the memory of one",
    )


def peak_memory(path: Path) -> int:
    tracemalloc.start()
    try:
        tabpg.load(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def bare_pass(path: Path, delimiter: str) -> None:
    """The least that any reader does. It keeps nothing and checks nothing."""
    with open(path, newline="") as file:
        reader = csv.reader(file, delimiter=delimiter)
        next(reader)
        if delimiter == ",":
            for state, action, next_state, probability, reward in reader:
                int(state), int(action), int(next_state), float(probability), float(reward)
        else:
            for _, _, _, probability, reward in reader:
                float(probability.replace(",", ".")), float(reward.replace(",", "."))


def write_csv(path: Path, count: int, label: str = "{}", delimiter: str = ",") -> Path:
    """With semicolons, the numbers have decimal commas."""
    model = garnet(count // ROWS_PER_STATE)
    state, action, _ = np.indices(model.successor.shape)
    columns = state, action, model.successor, model.probability, model.reward[state, action]
    line = delimiter.join([label, "{}", label, "{}", "{}\n"])
    text = "".join(map(line.format, *(column.ravel().tolist() for column in columns)))
    header = delimiter.join(["state", "action", "next_state", "probability", "reward\n"])
    path.write_text(header + (text.replace(".", ",") if delimiter == ";" else text))
    return path


def write_pomdp(path: Path, size: int) -> Path:
    """About `size` bytes of single cells, the slowest form to read."""
    states = size // POMDP_BYTES_PER_STATE
    model = garnet(states)
    lines = [f"discount: 0.95\nvalues: reward\nstates: {states}\nactions: 4\nobservations: 8"]
    for state, action in np.ndindex(states, 4):
        for branch, probability in enumerate(model.probability[state, action]):
            next_state = (model.successor[state, action, 0] + branch) % states
            lines.append(f"T: {action} : {state} : {next_state} {probability:.7f}")
        lines.append(f"R: {action} : {state} : * : * {model.reward[state, action]:.6f}")
    for state in range(states):
        lines += [f"O: * : {state} : {(state + k) % 8} {p}" for k, p in enumerate((0.8, 0.1, 0.1))]
    path.write_text("\n".join(lines))
    return path
