"""How time and memory grow. Each step runs in a fresh process, whose peak memory Linux reports."""

import gc
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import graphpickle
from benchmarks import workloads
from benchmarks.measuring import in_fresh_process, milliseconds, print_table

MIB = 1 << 20
SIZES = {"small": (40, 25, 15), "large": (2560, 1024, 1024)}  # MiB of each storage


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measured(step: Callable[[], Any]) -> tuple[Any, float, int]:
    """The result, the seconds, and how far the resident memory rose."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    result = step()
    return result, time.perf_counter() - start, resident("VmHWM") - before


def weights(size: str) -> list[torch.Tensor]:
    block = torch.randn(MIB // 4, generator=torch.Generator().manual_seed(0)) * 0.02
    return [(block * torch.linspace(1, 2, mib)[:, None]) for mib in SIZES[size]]


def child(step: str, size: str, path: str) -> None:
    graphpickle.loads(graphpickle.dumps(workloads.chain(9)[0]))  # imports are not what is measured
    if step.startswith("dump"):
        saved = workloads.chain(int(size))[0] if size.isdigit() else weights(size)
        options = graphpickle.Options(compress_weights=step != "dump raw")
        _, seconds, grown = measured(lambda: graphpickle.dump(saved, path, options))
    else:
        loaded, seconds, grown = measured(lambda: graphpickle.load(path, fake=step == "load fake"))
        if step == "load" and not size.isdigit():
            grown -= sum(tensor.nbytes for tensor in loaded)
            assert all(map(torch.equal, loaded, weights(size)))
    print(
        json.dumps(
            [milliseconds(seconds), f"{max(grown, 0) / MIB:,.0f} MiB", f"{Path(path).stat().st_size / MIB:,.2f} MiB"]
        )
    )


def run() -> None:
    plans = {
        "10,000 nodes": ("10000", ("dump", "load")),
        "100,000 nodes": ("100000", ("dump", "load")),
        **{
            f"{sum(mib):,} MiB of weights": (size, ("dump raw", "load", "load fake", "dump", "load"))
            for size, mib in SIZES.items()
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            (name, step, *in_fresh_process("benchmarks.scale", step, size, Path(folder, "file.gpk")))
            for name, (size, steps) in plans.items()
            for step in steps
        ]
    print_table("Scale", ("Saved", "Step", "Time", "Peak memory beyond the weights", "File"), rows)


if __name__ == "__main__":
    child(*sys.argv[1:])
