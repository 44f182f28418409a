"""Print the tables of docs/performance.md. Needs `pip install ".[bench]"`."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

SECTIONS = ("graphs", "fidelity", "weights", "mapped", "scale", "calls")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", type=str.lower, help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--runs", type=int, default=1, help="give the median and the range of this many processes")
    parser.add_argument("--chart", type=Path, help="also draw the ratios of `graphs` into this PNG or SVG file")
    parser.add_argument("--baseline", type=Path, help="time dumps and loads against this other checkout of graphpickle")
    arguments = parser.parse_args()
    sections = arguments.sections or (() if arguments.baseline else SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    importlib.import_module("benchmarks.preamble")
    measuring = importlib.import_module("benchmarks.measuring")
    measuring.print_machine()
    parts = {section: [] for section in sections}
    if arguments.baseline:
        parts["baseline"] = [str(arguments.baseline.expanduser().resolve())]
    for section, extra in parts.items():
        code = f"import sys, benchmarks.preamble, benchmarks.{section}; benchmarks.{section}.run(*sys.argv[1:])"
        command = [sys.executable, "-c", code, *extra]
        outputs = [subprocess.check_output(command, cwd=measuring.REPOSITORY, text=True) for _ in range(arguments.runs)]
        print(tables := measuring.merged(outputs), flush=True)
        if section == "graphs" and arguments.chart:
            importlib.import_module("benchmarks.chart").draw(tables, arguments.chart.expanduser())


if __name__ == "__main__":
    main()
