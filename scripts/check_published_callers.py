"""Run the unedited serializers of vLLM and torchtitan across two processes, with torch's pickler and then with ours.

Neither needs a GPU for this. Install them beside torch, transformers, pydantic and apache-tvm-ffi:

    pip install --no-deps --target callers vllm==0.35.0 torchtitan==0.4.0 blake3 cachetools cbor2 cloudpickle distro \\
        einops jiter msgspec openai prometheus_client psutil py-cpuinfo pybase64 pyzmq sniffio \\
        spmd_types==0.3.1 torch_remat==0.2.2 uvloop "llguidance<1.8" tiktoken xgrammar==0.2.9
    PYTHONPATH=callers python scripts/check_published_callers.py
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from torch import fx, nn

import graphpickle

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_MEGA_AOT_ARTIFACT": "0",  # otherwise vLLM writes the graph, and never reads it
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
MAGIC = b"\x89GPK"
Figures = dict[str, float]


@contextlib.contextmanager
def timed(figures: Figures) -> Iterator[None]:
    start = time.process_time()
    yield
    figures["seconds"] = time.process_time() - start


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return LlamaModel(LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)).eval()


def save_with_vllm(folder: Path, figures: Figures) -> None:
    from vllm.compilation.caching import VllmSerializableFunction

    def backend(gm: fx.GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
        real = [value.node.hint if isinstance(value, torch.SymInt) else value for value in inputs]
        torch.save((real, gm(*real)), folder / "expected.pt")
        function = VllmSerializableFunction(gm, inputs, "model", gm)
        with timed(figures):
            saved = VllmSerializableFunction.serialize_compile_artifacts(function)
        figures["nodes"] = len(gm.graph.nodes)
        (folder / "artifact").write_bytes(saved)
        return gm

    tokens = torch.arange(8).view(1, 8)
    torch._dynamo.mark_dynamic(tokens, 1)
    with torch.no_grad():
        torch.compile(llama(), backend=backend, fullgraph=True)(tokens)


def load_with_vllm(folder: Path, figures: Figures) -> None:
    import vllm.compilation.backends  # noqa: F401  (its import is no part of the load)
    from vllm.compilation import caching

    # A real VllmConfig for the CPU demands triton-cpu. Only a later compilation would read it.
    with mock.patch.object(caching, "get_current_vllm_config"), timed(figures):
        function = caching.VllmSerializableFunction.deserialize_compile_artifacts((folder / "artifact").read_bytes())
    inputs, expected = torch.load(folder / "expected.pt")
    with torch.no_grad():
        torch.testing.assert_close(function.graph_module(*inputs), expected, rtol=0, atol=0)
    # vLLM saves the graph and its inputs apart, and compiles the one with the other.
    for node, example in zip(function.graph_module.graph.nodes, function.example_inputs, strict=False):
        if isinstance(example, torch.SymInt):
            assert node.meta["example_value"].node.expr == example.node.expr


class Regions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.first(x)
        with fx.traceback.annotate({"compile_with_inductor": {}}):
            hidden = hidden.sin() * hidden
        return self.second(hidden)


def training_step(model: nn.Module) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    def step(x: torch.Tensor) -> list[torch.Tensor]:
        loss = model(x).square().sum()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    return step


def save_with_torchtitan(folder: Path, figures: Figures) -> None:
    from torchtitan.experiments.graph_trainer import inductor_passes, make_fx_tracer, precompile, storage

    model = Regions()
    traced = make_fx_tracer.minimal_fx_tracer(training_step(model), model)(torch.ones(4, 8))
    traced.gm = inductor_passes.regional_inductor_pass(traced.gm, traced.example_inputs)
    assert any(hasattr(node.target, "__wrapped__") for node in traced.gm.graph.nodes), "no region was compiled"
    with timed(figures):
        path = precompile.precompile_fx_trace_save(traced, storage.DiskStorageAdapter(folder))
    figures["nodes"] = len(traced.gm.graph.nodes)
    (folder / "artifact").write_bytes(Path(path).read_bytes())


def load_with_torchtitan(folder: Path, figures: Figures) -> None:
    from torchtitan.experiments.graph_trainer import make_fx_tracer, precompile, storage

    model, x = Regions(), torch.randn(4, 8)
    with timed(figures):
        traced = precompile.precompile_fx_trace_load(storage.DiskStorageAdapter(folder), "", ())
    torch.testing.assert_close(make_fx_tracer.run_traced(traced, module=model)(x), training_step(model)(x))


STEPS = {
    "vllm": {"save": save_with_vllm, "load": load_with_vllm},
    "torchtitan": {"save": save_with_torchtitan, "load": load_with_torchtitan},
}


def run_step(package: str, step: str, pickler: str, folder: str) -> None:
    import torch.fx._graph_pickler  # noqa: F401  (neither pickler's time includes this import)

    if pickler == "graphpickle":
        graphpickle.replace_torch_pickler(native=True)
    figures: Figures = {}
    STEPS[package][step](Path(folder), figures)
    Path(folder, f"{step}.json").write_text(json.dumps(figures))


def main() -> None:
    print(f"torch {torch.__version__}; CPU seconds of one run\n")
    print("| Caller | Nodes | Pickler | Bytes | Save | Load |\n|---|---|---|---|---|---|")
    for package in STEPS:
        for pickler in ("torch", "graphpickle"):
            with tempfile.TemporaryDirectory() as folder:
                for step in ("save", "load"):
                    command = [sys.executable, __file__, package, step, pickler, folder]
                    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)
                saved = Path(folder, "artifact").read_bytes()
                save, load = (json.loads(Path(folder, f"{step}.json").read_text()) for step in ("save", "load"))
            assert (MAGIC in saved) == (pickler == "graphpickle")
            sizes = f"{package} {version(package)} | {save['nodes']} | {pickler} | {len(saved):,}"
            print(f"| {sizes} | {save['seconds']:.2f} | {load['seconds']:.2f} |", flush=True)


if __name__ == "__main__":
    run_step(*sys.argv[1:]) if sys.argv[1:] else main()
