"""New storages, filled from the chunks of a payload."""

from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.tensors.cuda_uploads import UPLOAD_BYTES, CudaUploader
from graphpickle._codec.tensors.storages import MAX_THREADS, Located, allocate, moved_to, thread_count
from graphpickle._codec.tensors.tensor_loader import View
from graphpickle._codec.values.constants import parse_device
from graphpickle._format import compression, pages, weights
from graphpickle._format.container import ALIGNMENT, padding
from graphpickle._format.payload import Payload
from graphpickle._format.tables import DATA, META
from graphpickle._torch import tensors
from graphpickle.options import Progress


class StorageLoader:
    """Makes the storages of a load, and fills those whose data is in the payload."""

    def __init__(self, payload: Payload, views: list[View], progress: Progress | None) -> None:
        self._container, self._tables, self._whole = payload
        self._progress = progress
        self._kinds = [self._tables.storage_kinds[kind] for kind in self._tables.storages]
        first_layouts = dict(zip(self._tables.tensor_storages[::-1], self._tables.tensor_layouts[::-1], strict=True))
        self._first_views = [views[first_layouts[storage]] for storage in range(len(self._kinds))]
        self._devices = {kind.device: parse_device(kind.device) for kind in self._tables.storage_kinds}
        self._memories: list[torch.Tensor | None] = [None] * len(self._kinds)

    def load(self, *, mmap: bool) -> list[torch.Tensor | None]:
        """A tensor on each storage; None for the fake and the external ones."""
        located = weights.locate_chunks(self._container, self._tables, whole=self._whole)
        mapping = self._container.source.map() if mmap else None
        if mapping is not None:
            located = self._map(mapping, located)
        groups: dict[str, list[Located]] = {"cpu": [], "cuda": [], "meta": [], "other": []}
        device_types = {name: device.type for name, device in self._devices.items()}
        for pair in located:
            types = {device_types[self._kinds[storage].device] for storage, _, _ in pair[0].pieces}
            direct = len(types) == 1 and (pair[0].dtype is not None or "cuda" not in types)
            groups.get(types.pop() if direct else "other", groups["other"]).append(pair)
        uploaded = {pair[0].pieces[0][0] for pair in groups["cuda"]}
        for storage, kind in enumerate(self._kinds):
            if self._memories[storage] is None and kind.source in (DATA, META):
                device = self._devices[kind.device]
                if device_types[kind.device] in ("cpu", "meta") or storage in uploaded:
                    self._memories[storage] = allocate(kind.nbytes, self._first_views[storage], device)
                elif not kind.nbytes:
                    self._memories[storage] = torch.empty(0, dtype=torch.uint8).to(device)
        self._done, self._total = 0, sum(chunk.length for name in groups if name != "meta" for chunk, _ in groups[name])
        self._run(self._read_to_host, groups["cpu"], thread_count())
        self._upload_all(groups["cuda"])
        self._read_through_host(groups["other"])
        return self._memories

    def _map(self, mapping: memoryview, located: list[Located]) -> list[Located]:
        """Map each CPU storage whose bytes lie raw in the file. Returns the chunks that must still be read."""
        unmappable = set()
        for chunk, place in located:
            members = [storage for storage, _, _ in chunk.pieces]
            if place.codec != compression.RAW or any(self._kinds[storage].device[:3] != "cpu" for storage in members):
                unmappable.update(members)
        remaining = []
        for chunk, place in located:
            if chunk.pieces[0][0] in unmappable:
                remaining.append((chunk, place))
                continue
            offset = place.offset
            for storage, start, length in chunk.pieces:
                if not start:
                    region = mapping[offset : offset + self._kinds[storage].nbytes]
                    self._memories[storage] = torch.frombuffer(region, dtype=torch.uint8)
                offset += length + padding(length)
        return remaining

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
        """Other backends may not allocate raw storages, so each storage is filled on the host and moved as a tensor."""
        by_storage: dict[int, list[Located]] = {}
        for pair in located:
            by_storage.setdefault(pair[0].pieces[0][0], []).append(pair)
        for pairs in by_storage.values():
            moved = [storage for storage, _, _ in pairs[0][0].pieces if self._memories[storage] is None]
            for storage in moved:
                self._memories[storage] = torch.empty(self._kinds[storage].nbytes, dtype=torch.uint8)
            self._run(self._read_to_host, pairs, thread_count())
            for storage in moved:
                self._memories[storage] = moved_to(self._memory(storage), self._devices[self._kinds[storage].device])

    def _upload_all(self, located: list[Located]) -> None:
        if located:
            uploader = CudaUploader(
                self._container, {pair[0].pieces[0][0]: self._memory(pair[0].pieces[0][0]) for pair in located}
            )
            self._run(uploader.upload, located, MAX_THREADS, UPLOAD_BYTES)
