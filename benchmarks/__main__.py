"""Print the tables of docs/performance.md. Needs `pip install ".[bench]"`."""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

SECTIONS = ("graphs", "fidelity", "weights", "scale", "calls")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", type=str.lower, help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--runs", type=int, default=1, help="give the median and the range of this many processes")
    parser.add_argument("--chart", type=Path, help="also draw the ratios of `graphs` into this PNG or SVG file")
    arguments = parser.parse_args()
    sections = arguments.sections or SECTIONS
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    importlib.import_module("benchmarks.preamble")
    measuring = importlib.import_module("benchmarks.measuring")
    measuring.print_machine()
    for section in sections:
        code = f"import benchmarks.preamble, benchmarks.{section}; benchmarks.{section}.run()"
        command = [sys.executable, "-c", code]
        outputs = [subprocess.check_output(command, cwd=measuring.REPOSITORY, text=True) for _ in range(arguments.runs)]
        print(tables := measuring.merged(outputs), flush=True)
        if section == "graphs" and arguments.chart:
            importlib.import_module("benchmarks.chart").draw(tables, arguments.chart.expanduser())


if __name__ == "__main__":
    main()
