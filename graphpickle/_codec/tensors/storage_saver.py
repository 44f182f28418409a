"""The bytes of the storages that are being saved, wherever they lie."""

import threading

import torch

from graphpickle._codec.tensors.storages import copy_values, host_view, storage_bytes, thread_count
from graphpickle._torch import tensors


class StorageSaver:
    """Reads the storages of a save, from any thread. `views` has the tensors on each."""

    def __init__(self, views: list[list[torch.Tensor]], saved: list[int]) -> None:
        self._views = views
        self._lock = threading.Lock()
        self._host_copy: tuple[int, torch.Tensor] | None = None
        devices = {views[storage][0].device for storage in saved}
        # Threads and streams are only safe where we know the backend, and its pending work must finish first.
        self.threads = thread_count() if all(device.type in ("cpu", "cuda") for device in devices) else 1
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def read(self, storage: int, start: int, length: int) -> memoryview:
        tensor = self._views[storage][0]
        if tensor.is_cpu:
            return host_view(tensor, start, length)
        whole = self._logical_copy(storage) if tensors.is_plugin_device(tensor.device) else storage_bytes(tensor)
        return whole[start : start + length].cpu().numpy().data

    def _logical_copy(self, storage: int) -> torch.Tensor:
        """An NPU may keep a storage in a private layout, so its bytes are rebuilt from the values of its tensors."""
        with self._lock:
            if self._host_copy is None or self._host_copy[0] != storage:
                host = torch.zeros(self._views[storage][0].untyped_storage().nbytes(), dtype=torch.uint8, device="cpu")
                for tensor in self._views[storage]:
                    copy_values(view_like(host, tensor, int(tensor.storage_offset())), tensor.detach().cpu())
                self._host_copy = storage, host
            return self._host_copy[1]


def view_like(memory: torch.Tensor, model: torch.Tensor, offset: int) -> torch.Tensor:
    view = torch.empty(0, dtype=model.dtype, device=memory.device)
    view.set_(memory.untyped_storage(), offset, model.shape, model.stride())  # type: ignore[call-overload]
    tensors.set_lazy_bits(view, model.is_conj(), model.is_neg())
    return view
