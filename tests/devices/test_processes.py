"""What needs a process of its own: registering a device cannot be undone, and torch may abort."""

import json

import pytest
import torch
from torch import fx, nn

import graphpickle
from tests.devices.graphs import SelfAttention
from tests.devices.npu_scenarios import SCENARIOS
from tests.support.devices import has_device
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

without_npu = pytest.mark.skipif(has_device("npu"), reason="torch_npu holds the one slot for a plug-in")


@pytest.fixture(scope="module")
def failures_on_the_emulator():
    output = run_python(
        """
        import json, traceback
        from tests.inputs import emulated_npu
        emulated_npu.install()
        from tests.devices import npu_scenarios

        failures = dict.fromkeys(npu_scenarios.SCENARIOS)
        for name in failures:
            try:
                getattr(npu_scenarios, name)()
            except Exception:
                failures[name] = traceback.format_exc()
        print(json.dumps(failures))
        """,
        env={"PYTHONFAULTHANDLER": "1"},
    )
    return json.loads(output.splitlines()[-1])


@without_npu
@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_emulated_npu(name, failures_on_the_emulator):
    assert failures_on_the_emulator[name] is None, failures_on_the_emulator[name]


@without_npu
def test_a_payload_from_an_npu_loads_where_torch_knows_none(tmp_path):
    path = tmp_path / "npu.gp"
    run_python(
        """
        import sys, torch, graphpickle
        from tests.inputs import emulated_npu
        emulated_npu.install()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        torch.nn.init.eye_(model[0].weight), torch.nn.init.ones_(model[0].bias)
        graphpickle.dump((torch.fx.symbolic_trace(model.to("npu")), torch.device("npu")), sys.argv[1])
        """,
        path,
    )
    with pytest.raises(graphpickle.DeviceError, match=r'npu:0.*device="cpu".*fake=True'):
        graphpickle.load(path)
    gm, device = graphpickle.load(path, device="cpu")
    assert gm(torch.ones(2, device=device)).tolist() == [2, 2]


@without_npu
def test_fake_tensors_run_on_devices_that_are_absent(tmp_path):
    x = torch.randn(2, 5, 16)
    graphpickle.dump((torch.export.export(SelfAttention(), (x,)).run_decompositions().module(), x), tmp_path / "a.gp")
    graphpickle.dump((fx.symbolic_trace(nn.Sequential(nn.Linear(16, 16))), x), tmp_path / "b.gp")
    run_python(
        """
        import sys, warnings, pytest, torch, graphpickle

        def plan(path, device):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", graphpickle.GraphPickleWarning)
                gm, x = graphpickle.load(path, device=device, fake=True)
            with x.fake_mode:
                output = gm(x)
            assert (output.device.type, output.shape) == (device, (2, 5, 16))
            assert output.requires_grad != any("requires_grad=False" in str(item.message) for item in caught)
            assert all(item.filename == "<string>" for item in caught if "requires_grad=False" in str(item.message))
            return output.requires_grad

        lowered, linear = sys.argv[1:]
        assert plan(linear, "cuda") == torch.backends.cuda.is_built()
        assert plan(linear, "xpu") == torch.xpu._is_compiled()
        if torch.backends.cuda.is_built():
            plan(lowered, "cuda")
        graphpickle.register_fake_npu()
        graphpickle.register_fake_npu()
        assert plan(lowered, "npu") and plan(linear, "npu")
        plan(linear, "cuda")
        with pytest.raises(graphpickle.DeviceError, match='npu:0.*device="cpu".*fake=True'):
            graphpickle.load(linear, device="npu")
        torch.ones(2, requires_grad=True).sum().backward()
        """,
        tmp_path / "a.gp",
        tmp_path / "b.gp",
    )


@without_npu
def test_torch_npu_is_imported_only_when_an_npu_is_asked_for(tmp_path):
    (tmp_path / "torch_npu.py").write_text("from tests.inputs import emulated_npu\nemulated_npu.install()\n")
    run_python(
        """
        import sys, torch, graphpickle
        sys.path.append(sys.argv[1])
        payload = graphpickle.dumps(torch.ones(2))
        graphpickle.loads(payload, device={"npu": "cpu", "cpu": "meta"})
        assert "torch_npu" not in sys.modules
        assert graphpickle.loads(payload, device="npu").cpu().tolist() == [1, 1]
        """,
        tmp_path,
    )
