"""Time to the first result in a fresh process, with GraphCache and with torch's own ways to start warm.

Each figure is one process. Its clock starts once torch and transformers are imported and the model is built, and it
includes every import that a method needs beyond those. Run as `python -m benchmarks.cache`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import graphpickle
from benchmarks.measuring import compile_package
from benchmarks.workloads import LLAMA_SHAPES, Llama

Method = Callable[[torch.nn.Module, torch.Tensor, Path], Any]


def graph_cache(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    return graphpickle.GraphCache(saved).compile(model)(ids)


def torch_compile(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    return torch.compile(model)(ids)


def cache_artifacts(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    if saved.exists():
        torch.compiler.load_cache_artifacts(saved.read_bytes())
        return torch.compile(model)(ids)
    result = torch.compile(model)(ids)
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return result


def call_model(model: torch.nn.Module, ids: torch.Tensor) -> Any:
    return model(ids)


def aot_compile(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    if saved.exists():
        with saved.open("rb") as file:
            return torch.compiler.load_compiled_function(file)(model, ids)
    # Its default guards cannot be saved for this model.
    options = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
    compiled = torch.compile(call_model, fullgraph=True, options=options).aot_compile(((model, ids), {}))
    compiled.save_compiled_function(str(saved))
    return compiled(model, ids)


def torch_export(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    return torch.export.export(model, (ids,), dynamic_shapes=LLAMA_SHAPES)


def cached_export(model: torch.nn.Module, ids: torch.Tensor, saved: Path) -> Any:
    return graphpickle.GraphCache(saved).export(model, (ids,), dynamic_shapes=LLAMA_SHAPES)


COMPILERS: dict[str, Method] = {
    "torch.compile": torch_compile,
    "save_cache_artifacts": cache_artifacts,
    "aot_compile": aot_compile,
    "GraphCache.compile": graph_cache,
}
EXPORTERS: dict[str, Method] = {"torch.export": torch_export, "GraphCache.export": cached_export}


def measure_here(name: str, layers: int, saved: Path) -> float:
    model, ids = Llama(layers), torch.randint(0, 64, (1, 9))
    with torch.no_grad():
        start = time.perf_counter()
        result = {**COMPILERS, **EXPORTERS}[name](model, ids, saved)
        seconds = time.perf_counter() - start
        torch.testing.assert_close(result.module()(ids) if name in EXPORTERS else result, model(ids))
    return seconds


def measure(name: str, layers: int, saved: Path, inductor: Path) -> float:
    """The temporary folder moves too, since Inductor keeps its precompiled headers there."""
    inductor.mkdir(exist_ok=True)
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(inductor), "TMPDIR": str(inductor)}
    command = [sys.executable, "-m", "benchmarks.cache", "--measure", name, str(layers), str(saved)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-3000:]}")
    return float(done.stdout.split()[-1])


def compare_compilers(names: list[str], repeats: int, folder: Path) -> None:
    print("First result of a 2-layer Llama, in seconds\n")
    print("| Method | Cold | Warm | Warm, empty Inductor directory | Cold torch.compile over the last |")
    print("|---|---|---|---|---|")
    baseline = None
    for name in names:
        saved, inductor = folder / f"{name}-saved", folder / f"{name}-inductor"
        cold = measure(name, 2, saved, inductor)
        baseline = baseline or cold
        warm = min(measure(name, 2, saved, inductor) for _ in range(repeats))
        # torch.compile keeps nothing outside Inductor's directory, so without that it is cold.
        empty = (measure(name, 2, saved, folder / f"{name}-empty-{run}") for run in range(repeats))
        moved = cold if name == "torch.compile" else min(empty)
        print(f"| {name} | {cold:.2f} | {warm:.2f} | {moved:.2f} | {baseline / moved:.1f}x |", flush=True)


def compare_exporters(repeats: int, folder: Path) -> None:
    miss = measure("GraphCache.export", 32, folder / "exports", folder / "inductor")
    rounds = [
        [measure(name, 32, folder / "exports", folder / "inductor") for name in EXPORTERS] for _ in range(repeats)
    ]
    plain, hit = map(min, zip(*rounds, strict=True))
    print("\nExport of a 32-layer Llama, in seconds\n")
    print("| torch.export | GraphCache miss | GraphCache hit | torch.export over the hit |\n|---|---|---|---|")
    print(f"| {plain:.2f} | {miss:.2f} | {hit:.2f} | {plain / hit:.1f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compile", "export"])
    parser.add_argument("--no-peers", action="store_true", help="compare with torch.compile alone")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the best of; cold compiles run once")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        name, layers, saved = arguments.measure
        print(measure_here(name, int(layers), Path(saved)))
        return
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    compile_package()
    print(f"torch {torch.__version__}, {os.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only != "export":
            names = ["torch.compile", "GraphCache.compile"] if arguments.no_peers else list(COMPILERS)
            compare_compilers(names, arguments.repeats, Path(folder))
        if arguments.only != "compile":
            compare_exporters(arguments.repeats, Path(folder))


if __name__ == "__main__":
    main()
