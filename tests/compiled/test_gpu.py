"""Kernels for a GPU, from a builder to a server that has neither a compiler nor the builder's folders."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import graphpickle
from tests.support.machines import Machine

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


class Lookup(nn.Module):
    """A checked index, a reduction and a pointwise kernel. Inductor has several configurations for each."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.linear = nn.Embedding(10, 32), nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, ids):
        return (self.linear(self.norm(self.linear(self.table(ids)))) @ self.linear.weight).sin()


def ids(rows):
    return (torch.arange(rows * 8, device="cuda") % 10).view(rows, 8)


def build_file(path):
    program = torch.export.export(Lookup().cuda(), (ids(8),), dynamic_shapes=({0: Dim("rows")},))
    graphpickle.dump(graphpickle.compile(program), path)


def serve_file(path):
    served, model = graphpickle.load(path, native=True), Lookup().cuda()
    for rows in (1, 3, 20):
        torch.testing.assert_close(served(ids(rows)), model(ids(rows)), rtol=1e-3, atol=1e-3)


def call(machine, function, *arguments):
    """In a process where a call that runs the graph is an error."""
    strict = "import warnings; warnings.simplefilter('error', graphpickle.GraphPickleWarning)"
    code = f"from {function.__module__} import *; {strict}; {function.__name__}(*{list(map(str, arguments))})"
    return machine.run_code(code)


def make_unusable(machine):
    """As on a read-only image, where not even root can make its folder."""
    shutil.rmtree(machine.folder)
    machine.folder.symlink_to(machine.folder.with_name("absent"))


def test_a_file_holds_the_winners_and_needs_nothing_of_the_builders(tmp_path):
    builder, path = Machine(tmp_path / "builder"), tmp_path / "model.gpk"
    built = call(builder, build_file, path)
    assert built.timings and any("ptxas" in name for name in built.builds)
    make_unusable(builder)
    served = call(Machine(tmp_path / "server", compilers=False), serve_file, path)
    assert (served.timings, served.builds, served.devices) == (0, [], {0})


def step(x):
    from tests.devices.triton_kernels import doubled

    return doubled((x @ x).softmax(-1))


def capture_step(path, options):
    """As the cache does: once when the graph is compiled, and again when it has run."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    from graphpickle._compiler.inductor import capture

    captured = {}

    def compile_inner(*args, **kwargs):
        graph = compile_fx_inner(*args, **kwargs)
        captured.update(libraries=capture.extract_kernels(graph), source=graph.source_code)
        return graph

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=compile_inner, config_patches=json.loads(options))

    torch.compile(step, backend=backend)(torch.randn(64, 64, device="cuda"))
    tuned = capture.tuned_kernels(captured["libraries"])
    assert tuned and not capture.tuned_kernels(captured["libraries"] | tuned)
    Path(path).write_bytes(pickle.dumps((captured["source"], captured["libraries"] | tuned)))


def run_step(path):
    from graphpickle._compiler.inductor import runtime

    run, x = runtime.load_wrapper(runtime.Wrapper(*pickle.loads(Path(path).read_bytes()), {})), torch.randn(64, 64) / 4
    torch.testing.assert_close(run([x.cuda()])[0].cpu(), (x @ x).softmax(-1) * 2 + 1, rtol=1e-3, atol=1e-3)


SEARCHING = {"coordinate_descent_tuning": True, "triton.multi_kernel": 1}


@pytest.mark.parametrize(
    "options",
    [SEARCHING, pytest.param({"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}, marks=pytest.mark.sweep)],
    ids=["coordinate descent", "templates"],
)
def test_what_a_first_run_settles_is_captured_with_a_users_own_kernel(tmp_path, options):
    builder, path = Machine(tmp_path / "builder"), tmp_path / "step.pickle"
    assert call(builder, capture_step, path, json.dumps(options)).timings
    assert str(builder.folder) not in pickle.loads(path.read_bytes())[0]
    make_unusable(builder)
    served = call(Machine(tmp_path / "server", compilers=False), run_step, path)
    assert (served.timings, served.builds) == (0, [])
