"""Time to the first result in a fresh process, with GraphCache and with torch's own ways to start warm.

Each figure is one process. Its clock starts once torch and Dynamo are imported and the model is built, and it includes
every import that a method needs beyond those. Run as `python -m benchmarks.cache`.
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import nn

import graphpickle
from benchmarks.measuring import REPOSITORY, compile_package, print_machine, print_table
from benchmarks.workloads import LLAMA_SHAPES, Llama

Method = Callable[[nn.Module, torch.Tensor, Path], Any]


class WithBreak(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.inner(x)
        torch._dynamo.graph_break()
        return y.softmax(-1)


def mlp() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), torch.randn(4, 16)


def llama(layers: int) -> tuple[nn.Module, torch.Tensor]:
    return Llama(layers), torch.randint(0, 64, (1, 9))


def broken(model: nn.Module, x: torch.Tensor) -> tuple[nn.Module, torch.Tensor]:
    return WithBreak(model), x


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "MLP": mlp,
    "MLP, one break": lambda: broken(*mlp()),
    "Llama": lambda: llama(2),
    "Llama, one break": lambda: broken(*llama(2)),
}
EXPORTED, COMPILED = "32-layer Llama", "30-layer Llama"
DEEP_LLAMAS = {EXPORTED: 32, COMPILED: 30}


def graph_cache(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    return graphpickle.GraphCache(saved).compile(model)(x)


def torch_compile(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    return torch.compile(model)(x)


def cache_artifacts(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    if saved.exists():
        torch.compiler.load_cache_artifacts(saved.read_bytes())
        return torch.compile(model)(x)
    result = torch.compile(model)(x)
    saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
    return result


def call_model(model: nn.Module, x: torch.Tensor) -> Any:
    return model(x)


def aot_compile(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    if saved.exists():
        with saved.open("rb") as file:
            return torch.compiler.load_compiled_function(file)(model, x)
    # Its default guards cannot be saved for the Llama.
    options = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
    compiled = torch.compile(call_model, fullgraph=True, options=options).aot_compile(((model, x), {}))
    compiled.save_compiled_function(str(saved))
    return compiled(model, x)


def precompile(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    from torch.compiler import precompile

    files = {"artifact_path": saved.with_suffix(".py"), "cache_path": saved}
    if saved.exists():
        return precompile.load(**files)(model, x)
    with precompile.capture(call_model, **files) as capture:
        return capture(model, x)


def torch_export(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    return torch.export.export(model, (x,), dynamic_shapes=LLAMA_SHAPES)


def cached_export(model: nn.Module, x: torch.Tensor, saved: Path) -> Any:
    return graphpickle.GraphCache(saved).export(model, (x,), dynamic_shapes=LLAMA_SHAPES)


COMPILERS: dict[str, Method] = {
    "torch.compile": torch_compile,
    "save_cache_artifacts": cache_artifacts,
    "aot_compile": aot_compile,
    "precompile": precompile,
    "GraphCache.compile": graph_cache,
}
EXPORTERS: dict[str, Method] = {"torch.export": torch_export, "GraphCache.export": cached_export}


def measure_here(method: str, workload: str, saved: str) -> None:
    """A fresh process prints its seconds."""
    model, x = llama(DEEP_LLAMAS[workload]) if workload in DEEP_LLAMAS else MODELS[workload]()
    with torch.no_grad():
        start = time.perf_counter()
        result = {**COMPILERS, **EXPORTERS}[method](model, x, Path(saved))
        seconds = time.perf_counter() - start
        torch.testing.assert_close(result.module()(x) if method in EXPORTERS else result, model(x))
    print(seconds)


def measure(method: str, workload: str, saved: Path, inductor: Path, checkout: Path = REPOSITORY) -> float | None:
    """None if the method fails. The temporary folder moves too, since Inductor keeps its precompiled headers there."""
    inductor.mkdir(exist_ok=True)
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(inductor), "TMPDIR": str(inductor)}
    # Imported by name, since precompile has to find its function again.
    code = (
        "import sys, benchmarks; sys.path.insert(0, sys.argv.pop());"
        "import benchmarks.cache; benchmarks.cache.measure_here(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", code, method, workload, str(saved), str(checkout)]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if done.returncode:
        print(f"{method} fails on {workload}: {done.stderr.strip().splitlines()[-1][:300]}", file=sys.stderr)
    return None if done.returncode else float(done.stdout.split()[-1])


def summary(runs: list[float | None]) -> str:
    times = [seconds for seconds in runs if seconds is not None]
    if not runs or len(times) < len(runs):
        return "fails"
    spread = f" ({min(times):.2f} to {max(times):.2f})" if len(times) > 1 else ""
    return f"{statistics.median(times):.2f}{spread}"


def compare_compilers(methods: list[str], workloads: list[str], repeats: int, folder: Path) -> None:
    cases = {
        (workload, method): folder / str(number)
        for number, (workload, method) in enumerate((w, m) for w in workloads for m in methods)
    }
    cold = {case: measure(case[1], case[0], saved, saved.with_suffix(".inductor")) for case, saved in cases.items()}
    warm: dict[tuple[str, str], list[float | None]] = {case: [] for case in cases}
    moved: dict[tuple[str, str], list[float | None]] = {case: [] for case in cases}
    for run in range(repeats):  # The rivals take turns.
        for (workload, method), saved in cases.items():
            if cold[workload, method] is not None:
                warm[workload, method].append(measure(method, workload, saved, saved.with_suffix(".inductor")))
            if cold[workload, method] is not None and method != "torch.compile":  # It keeps nothing elsewhere.
                moved[workload, method].append(measure(method, workload, saved, saved.with_suffix(f".empty{run}")))
    rows = [
        (
            *case,
            summary([cold[case]]),
            summary(warm[case]),
            "as cold" if case[1] == "torch.compile" else summary(moved[case]),
        )
        for case in cases
    ]
    print_table("First result, in seconds", ("Model", "Method", "Cold", "Warm", "Warm, empty Inductor directory"), rows)


def ratios(ours: list[float | None], theirs: list[float | None]) -> str:
    return summary([mine and other and mine / other for mine, other in zip(ours, theirs, strict=True)])


def compare_exporters(repeats: int, folder: Path) -> None:
    plain, miss, hit = [], [], []
    for run in range(repeats):
        places = (folder / f"exports{run}", folder / "inductor")
        plain.append(measure("torch.export", EXPORTED, *places))
        miss.append(measure("GraphCache.export", EXPORTED, *places))
        hit.append(measure("GraphCache.export", EXPORTED, *places))
    header = ("torch.export", "GraphCache miss", "GraphCache hit", "Miss / torch.export", "torch.export / hit")
    row = (summary(plain), summary(miss), summary(hit), ratios(miss, plain), ratios(plain, hit))
    print_table(f"Export of the {EXPORTED}, in seconds", header, [row])


def cold_compiles(workload: str, repeats: int, folder: Path) -> tuple[list[float | None], list[float | None]]:
    """With torch.compile and with a miss. Every compilation starts with an empty Inductor directory."""
    folder.mkdir()
    plain, miss = [], []
    for run in range(repeats):
        plain.append(measure("torch.compile", workload, folder / "none", folder / f"plain{run}"))
        miss.append(measure("GraphCache.compile", workload, folder / f"cache{run}", folder / f"miss{run}"))
    return plain, miss


def compare_misses(repeats: int, folder: Path) -> None:
    workload = "Llama, one break"
    plain, miss = cold_compiles(workload, repeats, folder)
    header = ("torch.compile", "GraphCache miss", "Miss / torch.compile")
    print_table(
        f"First result of the {workload}, in seconds", header, [(summary(plain), summary(miss), ratios(miss, plain))]
    )


def compare_deep(repeats: int, folder: Path, baseline: Path | None) -> None:
    plain, miss = cold_compiles(COMPILED, repeats, folder)
    ours, hit, earlier = "GraphCache.compile", [], []
    old = (folder / "baseline", folder / "miss0")
    if baseline:
        measure(ours, COMPILED, *old, baseline)
    for _ in range(repeats):
        hit.append(measure(ours, COMPILED, folder / "cache0", folder / "miss0"))
        earlier += [measure(ours, COMPILED, *old, baseline)] if baseline else []
    header = ("torch.compile", "GraphCache miss", "GraphCache hit", "Miss / torch.compile")
    row = (summary(plain), summary(miss), summary(hit), ratios(miss, plain))
    if baseline:
        header, row = (*header, "Baseline's hit", "Hit / baseline's"), (*row, summary(earlier), ratios(hit, earlier))
    print_table(f"First result of the {COMPILED}, in seconds", header, [row])


def main() -> None:
    has_precompile = importlib.util.find_spec("torch.compiler.precompile") is not None
    available = [method for method in COMPILERS if has_precompile or method != "precompile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["compile", "export", "miss", "deep"])
    parser.add_argument("--baseline", type=Path, help="a checkout of another release, for the deep model's hit")
    parser.add_argument("--methods", nargs="+", choices=available, default=available)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--no-peers", action="store_true", help="compare with torch.compile alone")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs to take the median of; the small models' cold compiles run once"
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    compile_package()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only in (None, "compile"):
            methods = ["torch.compile", "GraphCache.compile"] if arguments.no_peers else arguments.methods
            compare_compilers(methods, arguments.models, arguments.repeats, Path(folder))
        if arguments.only in (None, "export"):
            compare_exporters(arguments.repeats, Path(folder))
        if arguments.only in (None, "miss"):
            compare_misses(arguments.repeats, Path(folder, "miss"))
        if arguments.only in (None, "deep"):
            compare_deep(arguments.repeats, Path(folder, "deep"), arguments.baseline and arguments.baseline.resolve())


if __name__ == "__main__":
    main()
