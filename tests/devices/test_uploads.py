"""The route of weights to a GPU, as far as it can be followed without one. test_cuda.py has the rest."""

import contextlib
import threading

import pytest
import torch

import graphpickle
from graphpickle import Options
from graphpickle._codec.tensors import storage_loader
from graphpickle._codec.tensors.cuda_uploads import UPLOAD_BYTES, CudaUploader
from tests.support.processes import run_python


class ModelOfCuda(threading.local):
    """How torch.cuda treats a thread's current device, and which devices that gives a context."""

    current = 0

    def __init__(self, contexts):
        self.contexts = contexts

    @contextlib.contextmanager
    def device(self, device):
        previous, self.current = self.current, device.index
        self.contexts.add(self.current)
        yield
        self.current = previous

    @contextlib.contextmanager
    def stream(self, stream):
        yield
        self.contexts.add(self.current)  # it sets the earlier stream again, and with it that stream's device

    def on(self, device):
        self.contexts.add(device.index)
        return self

    def synchronize(self):
        pass


@pytest.mark.parametrize("compress", [True, False])
def test_upload_threads_touch_only_the_target_gpu(compress, monkeypatch):
    contexts, empty = set(), torch.empty
    cuda = ModelOfCuda(contexts)

    def pinning_empty(*args, pin_memory=False, **kwargs):
        contexts.update([cuda.current] * pin_memory)
        return empty(*args, **kwargs)

    def upload_to_host_memory(container, memories, _):
        return CudaUploader(container, memories, torch.device("cuda:3"))

    saved = [torch.randn(UPLOAD_BYTES // 2), torch.randn(300, 300).bfloat16()]
    payload = graphpickle.dumps(saved, Options(compress_weights=compress))
    for name, method in {"device": "device", "stream": "stream", "Stream": "on", "current_stream": "on"}.items():
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, method))
    monkeypatch.setattr(torch, "empty", pinning_empty)
    monkeypatch.setattr("graphpickle._devices.presence.is_present", lambda device: True)
    monkeypatch.setattr(storage_loader, "CudaUploader", upload_to_host_memory)
    monkeypatch.setattr(storage_loader, "allocate", lambda nbytes, *_: torch.zeros(nbytes, dtype=torch.uint8))
    assert all(map(torch.equal, graphpickle.loads(payload, device="cuda:3"), saved))
    assert contexts == {3}


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this build has no CUDA tensor types")
def test_a_default_tensor_type_on_cuda_leaves_host_memory_on_the_host():
    """With no GPU visible, every allocation that names no device raises."""
    run_python(
        """
        import torch, graphpickle
        from tests.inputs import emulated_npu
        emulated_npu.install()
        saved = [torch.randn(3), torch.randn(200, 200), torch.empty(0), torch.arange(4)]
        others = graphpickle.dumps([torch.Generator(), torch.nested.nested_tensor([saved[0], saved[0][:2]])])
        torch.set_default_tensor_type(torch.cuda.HalfTensor)
        assert graphpickle.loads(others)[1][1].tolist() == saved[0][:2].tolist()
        for device in ("cpu", "npu"):
            loaded = graphpickle.loads(graphpickle.dumps(saved), device=device)
            back = graphpickle.loads(graphpickle.dumps(loaded), device="cpu")
            assert all(map(torch.equal, back, saved))
        """,
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
