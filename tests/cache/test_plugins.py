"""A device plug-in that sets itself up inside Inductor's call, as torch_npu does, on the emulated NPU."""

import json

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.slow

PLUGIN = """
import torch
from tests.inputs import emulated_npu
from torch_npu import config

def capture_graph(model, *args, **kwargs):
    return model

def call_with_set_up(self, graph, inputs, original=torch._TorchCompileInductorWrapper.__call__):
    import torch._inductor.compile_fx
    torch._inductor.compile_fx.cudagraphify = capture_graph
    return original(self, graph, inputs)

emulated_npu.install()
torch._TorchCompileInductorWrapper.__call__ = call_with_set_up
"""
PROGRAM = """
import json, os, sys, torch, torch_npu, graphpickle

def call(function, device, **options):
    torch.compiler.reset()
    cache, x = graphpickle.GraphCache(sys.argv[1]), torch.arange(4.0).view(2, 2)
    assert torch.equal(cache.compile(function, **options)(x.to(device)).cpu(), function(x))
    return cache.stats().hits

def square(x): return x @ x
def gram(x): return x @ x.T

hits = [call(square, "cpu")]
assert torch._inductor.compile_fx.cudagraphify is torch_npu.capture_graph
hits += [call(gram, "cpu"), call(square, "npu", backend="aot_eager")]
if sys.argv[2] == "warm":
    torch_npu.config.tile = 32
    hits.append(call(square, "npu", backend="aot_eager"))
    os.environ["TORCHINDUCTOR_NPU_BACKEND"] = "ascendc"
    hits.append(call(square, "npu", backend="aot_eager"))
print(json.dumps(hits))
"""


def test_a_hit_gets_the_plugins_set_up_and_its_settings_are_in_the_key(folder, tmp_path):
    (package := tmp_path / "torch_npu").mkdir()
    (package / "__init__.py").write_text(PLUGIN)
    (package / "config.py").write_text("tile = 16")
    cold, warm = (json.loads(run_python(PROGRAM, folder, step, cwd=tmp_path)) for step in ("cold", "warm"))
    assert (cold, warm) == ([0, 0, 0], [1, 1, 1, 0, 0])
