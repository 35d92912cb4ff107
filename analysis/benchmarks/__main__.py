"""Run benchmarks and print a Markdown table: python -m analysis.benchmarks [TOPIC]... [--quick]"""

import argparse
import pkgutil
from importlib import import_module
from pathlib import Path


def main() -> None:
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    topics = [module.name for module in modules if not module.name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(topics)}; all by default")
    parser.add_argument("--quick", action="store_true", help="small inputs, to see that they run")
    options = parser.parse_args()
    print("| work | tabpg | peer | peer's time | ratio | target | detail |")
    print("|---|---:|---|---:|---:|---:|---|")
    for topic in options.topics or topics:
        for row in import_module(f"analysis.benchmarks.{topic}").rows(options.quick):
            missed = row.target is not None and row.ratio < row.target
            target = "" if row.target is None else f"{row.target:g}×{' missed' if missed else ''}"
            ratio = f"{row.ratio:,.0f}×" if row.ratio >= 100 else f"{row.ratio:.3g}×"
            times = duration(row.seconds), row.peer, duration(row.peer_seconds)
            print("|", " | ".join([row.work, *times, ratio, target, row.detail]), "|", flush=True)


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


if __name__ == "__main__":
    main()
