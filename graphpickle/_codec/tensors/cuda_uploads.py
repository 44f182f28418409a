"""Chunks of tensor data straight to CUDA."""

import threading

import torch

from graphpickle._codec.tensors.storages import Located, host_view, storage_bytes
from graphpickle._format import weights
from graphpickle._format.container import Container

UPLOAD_BYTES = 16 << 20


class CudaUploader:
    """Each thread reads into a pinned buffer of its own, and copies from it on a stream of its own."""

    def __init__(self, container: Container, memories: dict[int, torch.Tensor]) -> None:
        self._container = container
        self._destinations = {storage: storage_bytes(memory) for storage, memory in memories.items()}
        self._own = threading.local()
        # The allocator may hand out memory that work queued on the current stream still uses.
        for device in {memory.device for memory in memories.values()}:
            torch.cuda.current_stream(device).synchronize()

    def upload(self, batch: list[Located]) -> None:
        """The chunks, each part of one storage, hold at most UPLOAD_BYTES together."""
        if not hasattr(self._own, "pinned"):
            self._own.pinned = torch.empty(UPLOAD_BYTES, dtype=torch.uint8, pin_memory=True)
            self._own.streams = {}
        pinned, streams = self._own.pinned, self._own.streams
        offset = 0
        try:
            for chunk, place in batch:
                storage, start, length = chunk.pieces[0]
                weights.read_chunk(self._container, place, host_view(pinned, offset, length))
                destination = self._destinations[storage][start : start + length]
                if destination.device not in streams:
                    streams[destination.device] = torch.cuda.Stream(destination.device)
                with torch.cuda.stream(streams[destination.device]):
                    destination.copy_(pinned[offset : offset + length], non_blocking=True)
                offset += length
        finally:
            for stream in streams.values():
                stream.synchronize()
