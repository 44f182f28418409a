"""Run by benchmarks.compiled in a fresh process without transformers: the seconds to the first result."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

RIVALS = {"graphpickle": "model.gpk", "graphpickle, C++ wrapper": "cpp.gpk", "AOTInductor": "model.pt2"}


def load_rival(rival: str, folder: Path) -> Callable[..., Any]:
    if rival == "AOTInductor":
        import torch._inductor.codecache  # its loader uses this module without importing it

        return torch._inductor.aoti_load_package(str(folder / RIVALS[rival]))
    import graphpickle

    warnings.simplefilter("error", graphpickle.GraphPickleWarning)  # such as that the graph runs instead
    return graphpickle.load(folder / RIVALS[rival], native=True, plain_containers=True)


def main(rival: str, folder: str) -> None:
    sys.modules["transformers"] = None  # type: ignore[assignment]
    before_torch = time.perf_counter()
    import torch

    importing = time.perf_counter() - before_torch
    cases = torch.load(Path(folder, "cases.pt"))
    start = time.perf_counter()
    with torch.no_grad():
        run = load_rival(rival, Path(folder))
        results = [run(*cases[0][0])]
        seconds = time.perf_counter() - start
        results += [run(*inputs) for inputs, _ in cases[1:]]
    errors = []
    for result, (_, expected) in zip(results, cases, strict=True):
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
        errors += [float((result[key] - expected[key]).abs().max()) for key in expected]
    print(json.dumps({"after torch": seconds, "with torch": seconds + importing, "error": max(errors)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
