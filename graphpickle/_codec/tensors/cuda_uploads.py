"""Chunks of tensor data straight to CUDA."""

import threading

import torch

from graphpickle._codec.tensors.storages import HOST, Located, host_view, storage_bytes
from graphpickle._format import weights
from graphpickle._format.container import Container

UPLOAD_BYTES = 16 << 20


class CudaUploader:
    """Fills storages on one GPU. Each thread reads into its own pinned buffer, and copies from it on its own stream."""

    def __init__(self, container: Container, memories: dict[int, torch.Tensor], device: torch.device) -> None:
        self._container, self._device = container, device
        self._destinations = {storage: storage_bytes(memory) for storage, memory in memories.items()}
        self._own = threading.local()
        # The allocator may hand out memory that work queued on the current stream still uses.
        torch.cuda.current_stream(device).synchronize()

    def upload(self, batch: list[Located]) -> None:
        """The chunks, each part of one storage, hold at most UPLOAD_BYTES together."""
        # A new thread starts on GPU 0, where pinning memory or leaving a stream's context would make a CUDA context.
        # Leaving a device's context makes none.
        with torch.cuda.device(self._device):
            if not hasattr(self._own, "stream"):
                self._own.pinned = torch.empty(UPLOAD_BYTES, dtype=torch.uint8, device=HOST, pin_memory=True)
                self._own.stream = torch.cuda.Stream(self._device)
            try:
                with torch.cuda.stream(self._own.stream):
                    self._copy(batch, self._own.pinned)
            finally:
                self._own.stream.synchronize()

    def _copy(self, batch: list[Located], pinned: torch.Tensor) -> None:
        offset = 0
        for chunk, place in batch:
            ((storage, start, length),) = chunk.pieces
            weights.read_chunk(self._container, place, host_view(pinned, offset, length))
            self._destinations[storage][start : start + length].copy_(
                pinned[offset : offset + length], non_blocking=True
            )
            offset += length
