"""New storages, filled from the chunks of a payload.

A chunk takes one of three routes. It is read straight into storages on the host; or, if it is part of a large CUDA
storage, uploaded through pinned memory; or else read into host storages that are then moved as tensors.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.tensors.cuda_uploads import UPLOAD_BYTES, CudaUploader
from graphpickle._codec.tensors.storages import (
    HOST,
    MAX_THREADS,
    Located,
    allocate,
    first_storage,
    mapped,
    moved_to,
    thread_count,
)
from graphpickle._codec.tensors.tensor_loader import View
from graphpickle._codec.values.constants import parse_device
from graphpickle._format import pages, weights
from graphpickle._format.container import ALIGNMENT, padding
from graphpickle._format.payload import Payload
from graphpickle._format.tables import DATA, META
from graphpickle._torch import tensors
from graphpickle.options import Progress


class StorageLoader:
    """Makes the storages of a load, and fills those whose data is in the payload."""

    def __init__(self, payload: Payload, views: list[View], progress: Progress | None) -> None:
        self._container, self._tables, self._whole = payload
        self._views, self._progress = views, progress
        self._done = self._total = 0
        self._kinds = list(map(self._tables.storage_kinds.__getitem__, self._tables.storages))
        self._real = self._tables.storages_from(DATA, META)
        rows = zip(self._tables.tensor_storages[::-1], self._tables.tensor_layouts[::-1], strict=True)
        self._first_layouts = dict(rows) if self._real else {}
        self._devices = {kind.device: parse_device(kind.device) for kind in self._tables.storage_kinds}
        self._memories: list[torch.Tensor | None] = [None] * len(self._kinds)

    def load(self, *, mmap: bool) -> list[torch.Tensor | None]:
        """A tensor on each storage; None for the fake and the external ones."""
        mapping = self._container.source.map() if mmap else None
        take_raw = None if mapping is None else functools.partial(self._map, mapping)
        located = weights.locate_chunks(self._container, self._tables, whole=self._whole, take_raw=take_raw)
        device_types = {name: device.type for name, device in self._devices.items()}
        to_host, to_cuda, through_host = [], [], []
        for chunk, place in located:
            types = {device_types[self._kinds[storage].device] for storage, _, _ in chunk.pieces}
            if types == {"cpu"}:
                to_host.append((chunk, place))
            elif types == {"cuda"} and chunk.dtype is not None:
                to_cuda.append((chunk, place))
            elif types != {"meta"}:
                through_host.append((chunk, place))
        uploaded = {first_storage(chunk) for chunk, _ in to_cuda}
        for storage in self._real:
            if self._memories[storage] is None:
                kind = self._kinds[storage]
                device = self._devices[kind.device]
                if device_types[kind.device] in ("cpu", "meta") or storage in uploaded:
                    self._memories[storage] = allocate(kind.nbytes, self._views[self._first_layouts[storage]], device)
                elif not kind.nbytes:
                    self._memories[storage] = moved_to(torch.empty(0, dtype=torch.uint8, device=HOST), (), device)
        self._total = sum(chunk.length for chunk, _ in (*to_host, *to_cuda, *through_host))
        self._run(self._read_to_host, to_host, thread_count())
        self._upload(to_cuda)
        self._read_through_host(through_host)
        return self._memories

    def _map(self, mapping: memoryview, run: weights.Chunk, offset: int) -> bool:
        """Map storages whose bytes lie raw in the file, if they are for the CPU."""
        for storage, _, _ in run.pieces:
            if self._kinds[storage].device[:3] != "cpu":
                return False
        for storage, _, length in run.pieces:
            self._memories[storage] = mapped(
                mapping[offset : offset + length], self._views[self._first_layouts[storage]]
            )
            offset += length + padding(length)
        return True

    def _run(
        self, read: Callable[[list[Located]], None], located: list[Located], threads: int, size: int = 4 << 20
    ) -> None:
        batches = weights.batched(located, lambda pair: pair[0].length, size)
        for batch, _ in zip(batches, weights.in_order(read, batches, threads), strict=True):
            self._done += sum(chunk.length for chunk, _ in batch)
            if self._progress:
                self._progress(self._done, self._total)

    def _read_to_host(self, batch: list[Located]) -> None:
        for chunk, place in batch:
            if chunk.dtype is not None:
                storage, start, length = chunk.pieces[0]
                address = self._memory(storage).data_ptr()
                if not start:
                    pages.prefer_huge_pages(address, self._kinds[storage].nbytes)
                pages.prepare_for_writing(address + start, length)
                weights.read_chunk(self._container, place, tensors.host_memory(address + start, length))
                continue
            shared, offset = memoryview(bytearray(chunk.length)), 0
            weights.read_chunk(self._container, place, shared)
            for storage, _, length in chunk.pieces:
                memory: Any = self._memories[storage]
                if memory.is_cpu:
                    tensors.host_memory(memory.data_ptr(), length)[:] = shared[offset : offset + length]
                offset += length + -length % ALIGNMENT

    def _memory(self, storage: int) -> torch.Tensor:
        memory = self._memories[storage]
        assert memory is not None
        return memory

    def _read_through_host(self, located: list[Located]) -> None:
        """Other backends may not allocate raw storages. One storage, or one chunk of small ones, is held at a time."""
        if not located:
            return
        views: dict[int, list[View]] = collections.defaultdict(list)
        for storage, layout in zip(self._tables.tensor_storages, self._tables.tensor_layouts, strict=True):
            views[storage].append(self._views[layout])
        by_storage: dict[int, list[Located]] = collections.defaultdict(list)
        for chunk, place in located:
            by_storage[first_storage(chunk)].append((chunk, place))
        for group in by_storage.values():
            first_chunk, _ = group[0]
            staged = [storage for storage, _, _ in first_chunk.pieces if self._memories[storage] is None]
            for storage in staged:
                self._memories[storage] = torch.empty(self._kinds[storage].nbytes, dtype=torch.uint8, device=HOST)
            self._run(self._read_to_host, group, thread_count())
            for storage in staged:
                device = self._devices[self._kinds[storage].device]
                self._memories[storage] = moved_to(self._memory(storage), views[storage], device)

    def _upload(self, located: list[Located]) -> None:
        by_device: dict[torch.device, list[Located]] = collections.defaultdict(list)
        for chunk, place in located:
            by_device[self._memory(first_storage(chunk)).device].append((chunk, place))
        for device, group in by_device.items():
            memories = {first_storage(chunk): self._memory(first_storage(chunk)) for chunk, _ in group}
            self._run(CudaUploader(self._container, memories, device).upload, group, MAX_THREADS, UPLOAD_BYTES)
