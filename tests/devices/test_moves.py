"""What `device=` accepts, and which saved devices it moves."""

import pytest
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

import graphpickle
from graphpickle import DeviceError, UsageError
from graphpickle._format import packing
from tests.devices.graphs import fake_like, moved, targets
from tests.support.devices import has_device


def devices_after(saved, device):
    mode = FakeTensorMode()
    tensors = [fake_like(torch.ones(2), name, mode) for name in saved.split()]
    return " ".join(str(tensor.device) for tensor in moved(tensors, device))


@pytest.mark.parametrize(
    ("saved", "device", "expected"),
    [
        ("cpu", " CUDA : 1 ", "cuda:1"),
        ("cpu", torch.device("cuda", 2), "cuda:2"),
        ("cpu", 1, "cuda:1"),
        ("cpu", "1", "cuda:1"),
        ("cpu", "Meta", "meta"),
        ("cpu", "mps", "mps:0"),
        ("cpu", "xpu:1", "xpu:1"),
        ("cpu cpu meta", "cuda", "cuda:0 cuda:0 meta"),
        ("cuda:0 cpu cpu", "cuda:1", "cuda:1 cpu cpu"),
        ("cuda:0 cuda:1", "cpu:0", "cpu cpu"),
        ("cuda:0 cuda:1 cpu", {"cuda:0": "cuda:1", "cuda:1": "cuda:0"}, "cuda:1 cuda:0 cpu"),
        ("cuda:0 cuda:1 cpu", {" Cuda": "xpu"}, "xpu:0 xpu:1 cpu"),
        ("cuda:0 cuda:1", {"cuda": "cpu", torch.device("cuda:1"): 3}, "cpu cuda:3"),
        ("cuda:0 cpu", {"cpu": "meta", "npu": "cpu"}, "cuda:0 meta"),
        ("cuda:0", {}, "cuda:0"),
    ],
)
def test_where_tensors_go(saved, device, expected):
    assert devices_after(saved, device) == expected


def test_a_device_without_an_index_is_the_first():
    assert moved(torch.device("cuda"), {"cuda:0": "cpu"}) == torch.device("cpu")
    assert moved(torch.device("cuda:0"), {"cuda": "cpu"}) == torch.device("cpu")


@pytest.mark.parametrize("device", ["gpu", "", "cuda0", "mkldnn", {"cpu": "tpu"}, {"gpu": "cpu"}])
def test_an_unknown_name_lists_the_known_ones(device):
    with pytest.raises(DeviceError, match=r"known ones are cpu, cuda, .*meta, mps, .*npu"):
        moved(torch.ones(1), device)


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cuda:x", "cuda:300", -1])
def test_a_bad_index_is_named(device):
    with pytest.raises(DeviceError, match="index"):
        moved(torch.ones(1), device)


@pytest.mark.parametrize("device", [True, 1.5, ["cpu"], {"cpu": None}, {"cuda": "cpu", "CUDA": "meta"}])
def test_what_is_no_device_is_refused(device):
    with pytest.raises(UsageError):
        moved(torch.ones(1), device)


@pytest.mark.parametrize("device", ["cuda:99", "xpu:9", "hpu", "npu:9"])
def test_real_data_for_an_absent_device_offers_the_ways_out(device):
    with pytest.raises(DeviceError, match=rf'{device[:3]}.*device="cpu".*fake=True'):
        moved(torch.ones(1), device)


@pytest.mark.skipif(has_device("npu"), reason="this machine has an NPU")
def test_an_unregistered_npu_names_the_call_that_registers_one():
    with pytest.raises(DeviceError, match="register_fake_npu"):
        moved(torch.ones(1), "npu", fake=True)
    assert not hasattr(torch, "npu")


def test_data_that_was_saved_on_a_gpu_loads_without_one(monkeypatch):
    def pack_as_if_on_a_gpu(tables):
        tables.storage_kinds[:] = [kind._replace(device="cuda:99") for kind in tables.storage_kinds]
        return pack(tables)

    pack, saved = packing.pack_structure, [torch.randn(400, 400), torch.arange(3)]
    monkeypatch.setattr(packing, "pack_structure", pack_as_if_on_a_gpu)
    payload = graphpickle.dumps(saved)
    with pytest.raises(DeviceError, match=r'cuda:99.*device="cpu".*fake=True'):
        graphpickle.loads(payload)
    assert all(map(torch.equal, graphpickle.loads(payload, device="cpu"), saved))
    assert graphpickle.loads(payload, fake=True)[0].device == torch.device("cuda:99")


def test_a_graph_that_names_an_npu_loads_on_the_cpu_without_one():
    gm = fx.symbolic_trace(lambda x: x.npu(0).to("npu:0").type("torch.npu.HalfTensor"))
    loaded = graphpickle.loads(graphpickle.dumps(gm), device="cpu")
    assert targets(loaded) == ["to"] * 3
    assert loaded(torch.ones(1)).dtype == torch.float16
