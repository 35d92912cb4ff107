"""Run benchmarks and print Markdown tables: python -m analysis.benchmarks [TOPIC]... [--quick]"""

import argparse
import pkgutil
import subprocess
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from analysis.benchmarks._timing import Row, duration

HEADER = ["work", "tabpg", "peer", "peer's time", "ratio", "target", "detail"]


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    topics = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(topics)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that they run")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(topics):
        parser.error(f"{min(unknown)} is no topic; choose from {', '.join(topics)}")
    if len(options.topics) == 1:
        report(options.topics[0], options.quick)
        return
    # A process each, as one topic's threads and freed memory slow down the next one's peers.
    for topic in options.topics or topics:
        command = [sys.executable, "-m", __package__, topic, *["--quick"] * options.quick]
        subprocess.run(command, check=True)


def report(topic: str, quick: bool) -> None:
    print(f"\n### {topic.capitalize()}")
    module = import_module(f"analysis.benchmarks.{topic}")
    if hasattr(module, "rows"):
        show(HEADER, (cells(row, quick) for row in module.rows(quick)))
    else:
        for header, *rows in module.tables(quick):
            show(header, rows)


def cells(row: Row, quick: bool) -> list[str]:
    row = row._replace(target=None) if quick else row  # Targets are set for the full inputs.
    missed = row.target is not None and row.ratio < row.target
    target = "" if row.target is None else f"{row.target:g}×{' **missed**' if missed else ''}"
    ratio = f"{row.ratio:,.0f}×" if row.ratio >= 100 else f"{row.ratio:.3g}×"
    times = duration(row.seconds), row.peer, duration(row.peer_seconds)
    return [row.work, *times, ratio, target, row.detail]


def show(header: list[str], rows: Iterable[list[str]]) -> None:
    print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
