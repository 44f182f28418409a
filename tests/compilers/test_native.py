"""Compiled regions are saved, and since they are code they load only with native=True."""

import pickle
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import traceback as fx_traceback
from torch.fx.passes.regional_inductor import regional_inductor

import graphpickle as gp
from graphpickle._format import compression, container
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

X = torch.linspace(0, 1, 4)


def partly_compiled(x):
    with fx_traceback.annotate({"compile_with_inductor": {"inductor_configs": {"fallback_by_default": True}}}):
        y = x.sin() * x
    return y.cos()


@pytest.fixture(scope="module")
def payload():
    payloads = []

    def compile_regions(gm, inputs):
        compiled = regional_inductor(gm, *inputs)
        graph = compiled if isinstance(compiled, torch.fx.GraphModule) else compiled._orig_mod
        payloads.append(gp.dumps(graph))
        assert gp.differences(graph, gp.loads(payloads[0], native=True)) == []
        return compiled

    torch._dynamo.reset()
    torch.compile(partly_compiled, backend=aot_autograd(fw_compiler=compile_regions), fullgraph=True)(X)
    return payloads[0]


def run(gm):
    return gm([X])[0] if "args_list" in gm.code else gm(X)[0]


def test_it_runs_and_saves_again(payload):
    loaded = gp.loads(payload, native=True)
    assert torch.equal(run(loaded), partly_compiled(X))
    assert gp.dumps(loaded) == payload


@pytest.mark.parametrize("arguments", [{}, {"trusted": ["torch"]}, {"fake": True}, {"meta": False}], ids=str)
def test_without_the_argument_nothing_is_unpacked(payload, arguments):
    with (
        mock.patch.object(pickle, "loads", side_effect=AssertionError),
        mock.patch.object(compression, "decompress", wraps=compression.decompress) as unpack,
        pytest.raises(gp.UntrustedError, match=r"compiled code.*native=True"),
    ):
        gp.loads(payload, **arguments)
    assert unpack.call_count == 1 + arguments.get("meta", True)


def test_it_can_be_inspected_without_running_it(payload):
    assert gp.untrusted_names(payload) == []
    assert "native.0" in str(gp.inspect(payload))


def test_a_reader_that_lacks_the_feature_asks_for_an_upgrade(payload, monkeypatch):
    monkeypatch.setattr(container, "FEATURES", {})
    with pytest.raises(gp.FormatVersionError, match="native"):
        gp.loads(payload, native=True)


def test_it_stays_with_its_torch_and_its_device(payload, monkeypatch):
    with pytest.raises(gp.DeviceError, match="compiled"):
        gp.loads(payload, native=True, device="cuda", fake=True)
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with pytest.raises(gp.MissingNameError, match=r"compiled for.*9\.0\.0"):
        gp.loads(payload, native=True)


def test_damage_to_the_code_is_found_first(payload):
    damaged = bytearray(payload)
    damaged[len(payload) * 2 // 3] ^= 1
    with pytest.raises(gp.DamagedPayloadError):
        gp.loads(damaged, native=True)


@pytest.mark.sweep
def test_torchs_own_cache_of_regions_under_the_replacement(tmp_path):
    code = """
        import torch, graphpickle
        from torch._dynamo.backends.common import aot_autograd
        from torch._dynamo.utils import counters
        from torch.fx.passes.regional_inductor import regional_inductor
        from tests.compilers.test_native import X, partly_compiled

        graphpickle.replace_torch_pickler(native=True)
        torch._functorch.config.force_autograd_cache = torch._functorch.config.bundled_autograd_cache = True
        compiled = torch.compile(partly_compiled, backend=aot_autograd(fw_compiler=regional_inductor))
        assert torch.equal(compiled(X), partly_compiled(X))
        print(counters["aot_autograd"]["autograd_cache_hit"])
    """
    assert [run_python(code, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}) for _ in range(2)] == ["0\n", "1\n"]
