"""What a cache hit adds to every call, beside torch.compile. The backend's graph does nothing."""

import tempfile
import timeit
from collections.abc import Callable
from typing import Any

import torch

import graphpickle
from benchmarks.cache import llama, mlp
from benchmarks.measuring import print_table

MODELS = {"MLP": mlp, "30-layer Llama": lambda: llama(30)}
ROUNDS, CALLS = 200, 20


def idle(gm: torch.fx.GraphModule, _inputs: list[Any]) -> Callable[..., Any]:
    """A backend whose graph returns its first input for each output."""
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(node.name) for node in gm.graph.find_nodes(op="placeholder")]
    graph.output(tuple(inputs[0] for _ in gm.graph.output_node().args[0]))
    return torch.fx.GraphModule({}, graph).forward


def row(name: str, folder: str) -> tuple[str, ...]:
    model, x = MODELS[name]()
    graphpickle.GraphCache(folder).compile(model, backend=idle)(x)
    rivals = [torch.compile(model, backend=idle)]
    rivals.append(graphpickle.GraphCache(folder, on_miss="raise").compile(model, backend=idle))
    best = [float("inf")] * 2
    for _ in range(ROUNDS):
        for position, rival in enumerate(rivals):
            best[position] = min(best[position], timeit.timeit(lambda run=rival: run(x), number=CALLS) / CALLS)
    return name, *(f"{seconds * 1e6:.1f}" for seconds in best), f"{best[1] / best[0]:.2f}x"


def run() -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        rows = [row(name, folder) for name in MODELS]
    print_table("One call, in microseconds", ("Model", "torch.compile", "GraphCache hit", "Ratio"), rows)
