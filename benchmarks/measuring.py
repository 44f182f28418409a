"""Timing rivals side by side, and printing the result."""

import compileall
import gc
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

REPOSITORY = Path(__file__).resolve().parents[1]
_NUMBER = re.compile(r"\d[\d,]*(\.\d+)?")


def best_times(
    rivals: dict[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Seconds. The rivals take turns, so that a slow spell of the machine hits all of them."""
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, run in rivals.items():
            gc.collect()
            start = clock()
            result = run()
            best[name] = min(best[name], clock() - start)
            del result
    return best


def compile_package() -> None:
    """As installing it would. Otherwise a fresh process compiles our source, and not torch's."""
    compileall.compile_dir(REPOSITORY / "graphpickle", quiet=1)


def in_fresh_process(module: str, *arguments: object) -> Any:
    """Run `python -m module arguments`, and return the JSON of its last line."""
    command = [sys.executable, "-W", "ignore", "-m", module, *map(str, arguments)]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def milliseconds(seconds: float | None) -> str:
    return "fails" if seconds is None else f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def merged(outputs: Sequence[str]) -> str:
    """The tables of several runs as one. A cell that differs becomes its median and its range."""

    def cell(texts: Sequence[str]) -> str:
        numbers = [_NUMBER.search(text) for text in texts]
        if len(set(texts)) == 1 or not all(numbers):
            return " or ".join(dict.fromkeys(texts))
        ranked = sorted(filter(None, numbers), key=lambda number: float(number[0].replace(",", "")))
        return f"{ranked[len(ranked) // 2].string} ({ranked[0][0]} to {ranked[-1][0]})"

    lines = []
    for versions in zip(*(output.splitlines() for output in outputs), strict=True):
        columns = zip(*(line.removesuffix(" |").split(" | ") for line in versions), strict=True)
        lines.append(" | ".join(map(cell, columns)) + (" |" if versions[0].endswith(" |") else ""))
    return "\n".join(lines)


def print_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    models = (
        [line.partition(": ")[2] for line in cpuinfo.read_text().splitlines() if "model name" in line]
        if cpuinfo.exists()
        else []
    )
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = models[0] if models else platform.processor()
    print(f"{cpu}, {os.cpu_count()} cores, {gpu}; Python {platform.python_version()}, torch {torch.__version__}")
