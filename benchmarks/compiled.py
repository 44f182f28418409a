"""A compiled payload beside AOTInductor's package: `python -m benchmarks.compiled [MODEL ...] [--folder DIR]`."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.compiled_start import RIVALS, load_rival
from benchmarks.measuring import (
    best_times,
    compile_package,
    in_fresh_process,
    milliseconds,
    print_machine,
    print_table,
)

MODELS = {
    "resnet": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "smollm": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
STARTS, CALLS = 3, 30


class Untyped(torch.nn.Module):
    """AOTInductor's loader would need transformers for the output class."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(self.model(*inputs))


def inputs_of(model: str) -> list[tuple[torch.Tensor, ...]]:
    """What is exported, then two other sizes."""
    torch.manual_seed(0)
    if model == "resnet":
        return [(torch.randn(n, 3, h, w),) for n, h, w in ((2, 224, 224), (1, 224, 224), (3, 192, 256))]
    sizes = (2, 32), (1, 16), (3, 48)
    return [
        (torch.randint(1000, 20000, size), (torch.arange(size[1]) < 40).repeat(size[0], 1).long()) for size in sizes
    ]


def build(model: str, rival: str, folder: Path) -> None:
    """Runs in a process of its own. It also saves inputs, and what the eager model makes of them."""
    import transformers

    import graphpickle

    kind, name = MODELS[model]
    settings = {"use_cache": False} if model == "smollm" else {}
    eager = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **settings).eval()
    example, *others = inputs_of(model)
    with torch.no_grad():
        torch.save([(inputs, dict(eager(*inputs))) for inputs in others], folder / "cases.pt")
        dimensions = dict.fromkeys((0, 2, 3) if model == "resnet" else (0, 1), torch.export.Dim.DYNAMIC)
        shapes: Any = tuple(dimensions for _ in example)
        if rival == "AOTInductor":
            program = torch.export.export(Untyped(eager), example, dynamic_shapes=(shapes,))
        else:
            program = torch.export.export(eager, example, dynamic_shapes=shapes)
    start = time.perf_counter()
    if rival == "AOTInductor":
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / RIVALS[rival]))
    else:
        graphpickle.dump(graphpickle.compile(program, cpp_wrapper=rival != "graphpickle"), folder / RIVALS[rival])
    print(json.dumps(time.perf_counter() - start))


def first_result(rival: str, folder: Path) -> dict[str, float]:
    """As on a new machine: Inductor's folder is empty. Only AOTInductor gets a compiler on its path."""
    with tempfile.TemporaryDirectory() as empty:
        path = os.environ["PATH"] if rival == "AOTInductor" else empty
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty, TMPDIR=empty, PATH=path):
            return in_fresh_process("benchmarks.compiled_start", rival, folder)


def measure(model: str, rivals: list[str], folder: Path) -> list[list[object]]:
    folder.mkdir(parents=True, exist_ok=True)
    for rival in rivals:
        if not (folder / RIVALS[rival]).exists():
            in_fresh_process("benchmarks.compiled", model, "--folder", folder, "--build", rival)
    starts: dict[str, list[dict[str, float]]] = {rival: [] for rival in rivals}
    for _ in range(STARTS):
        for rival in rivals:
            starts[rival].append(first_result(rival, folder))
    loaded = {rival: load_rival(rival, folder) for rival in rivals}
    with torch.no_grad():
        calls = [
            best_times({rival: lambda run=run, inputs=inputs: run(*inputs) for rival, run in loaded.items()}, CALLS)
            for inputs, _ in torch.load(folder / "cases.pt")
        ]
    return [
        [
            model,
            rival,
            *(milliseconds(min(start[key] for start in starts[rival])) for key in ("after torch", "with torch")),
            *(milliseconds(times[rival]) for times in calls),
            f"{(folder / RIVALS[rival]).stat().st_size / 1e6:,.1f} MB",
            f"{max(start['error'] for start in starts[rival]):.0e}",
        ]
        for rival in rivals
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--folder", type=Path, help="keep the compiled files here, and use those that it has")
    parser.add_argument("--wrappers", action="store_true", help="also measure Inductor's C++ wrapper")
    parser.add_argument("--build", choices=RIVALS, help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv or [])
    if unknown := set(arguments.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)!r}")
    if arguments.build:
        build(arguments.models[0], arguments.build, arguments.folder)
        return
    compile_package()
    print_machine()
    rivals = [rival for rival in RIVALS if arguments.wrappers or "C++" not in rival]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        rows = [row for model in arguments.models or MODELS for row in measure(model, rivals, folder / model)]
    header = "model", "", "first result", "with import torch", "call, size 1", "call, size 2", "file", "error"
    print_table(f"Compiled programs, {torch.get_num_threads()} thread(s)", header, rows)


if __name__ == "__main__":
    main(sys.argv[1:])
