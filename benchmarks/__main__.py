"""Print the tables of docs/performance.md. Needs `pip install ".[bench]"`."""

import argparse
import importlib
from pathlib import Path

SECTIONS = ("graphs", "fidelity", "weights", "scale", "calls")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", type=str.lower, help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--chart", type=Path, help="also draw the ratios of `graphs` into this PNG or SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    importlib.import_module("benchmarks.preamble")
    importlib.import_module("benchmarks.measuring").print_machine()
    for section in arguments.sections or SECTIONS:
        result = importlib.import_module(f"benchmarks.{section}").run()
        if section == "graphs" and arguments.chart:
            importlib.import_module("benchmarks.chart").draw(result, arguments.chart.expanduser())


if __name__ == "__main__":
    main()
