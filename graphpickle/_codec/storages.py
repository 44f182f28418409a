"""The bytes of storages, from a tensor's memory into chunks and from chunks into new memory."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.constants import parse_device
from graphpickle._codec.tensor_reader import View
from graphpickle._format import compression, weights
from graphpickle._format.container import StoredChunk, padding
from graphpickle._format.payload import Payload
from graphpickle._format.tables import DATA, META
from graphpickle._torch import tensors
from graphpickle.errors import DeviceError
from graphpickle.options import Progress

Located = tuple[weights.Chunk, StoredChunk]

_MAX_THREADS = 8
_UPLOAD_BYTES = 16 << 20


def thread_count() -> int:
    return min(torch.get_num_threads(), _MAX_THREADS)


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())  # type: ignore[call-overload]


def _host_view(host: torch.Tensor, start: int, length: int) -> memoryview:
    return tensors.host_memory(host.untyped_storage().data_ptr() + start, length)


class StorageReader:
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
            return _host_view(tensor, start, length)
        whole = self._logical_copy(storage) if tensors.is_plugin_device(tensor.device) else storage_bytes(tensor)
        return whole[start : start + length].cpu().numpy().data

    def _logical_copy(self, storage: int) -> torch.Tensor:
        """An NPU may keep a storage in a private layout, so its bytes are rebuilt from the values of its tensors."""
        with self._lock:
            if self._host_copy is None or self._host_copy[0] != storage:
                host = torch.zeros(self._views[storage][0].untyped_storage().nbytes(), dtype=torch.uint8)
                for tensor in self._views[storage]:
                    copy_values(view_like(host, tensor), tensor.detach().cpu())
                self._host_copy = storage, host
            return self._host_copy[1]


def view_like(memory: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    view = torch.empty(0, dtype=model.dtype, device=memory.device)
    view.set_(memory.untyped_storage(), model.storage_offset(), model.shape, model.stride())  # type: ignore[call-overload]
    tensors.set_lazy_bits(view, model.is_conj(), model.is_neg())
    return view


def copy_values(destination: torch.Tensor, source: torch.Tensor) -> None:
    """copy_, into a destination that may be expanded."""
    for dim, step in enumerate(destination.stride()):
        if step == 0 and destination.shape[dim] > 1:
            destination, source = destination.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    with torch.no_grad():
        destination.copy_(source)


def allocate(nbytes: int, first: View, device: torch.device) -> torch.Tensor:
    """A storage, as its first tensor where the two coincide, which saves making a second tensor."""
    try:
        if first.span == nbytes and first.dtype is not torch.uint8:
            return torch.empty_strided(*first.geometry[:2], dtype=first.dtype, device=device)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except (RuntimeError, AssertionError) as error:
        raise _no_room(nbytes, device, error) from error


def _moved(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return host.to(device)
    except RuntimeError as error:
        raise _no_room(host.nbytes, device, error) from error


def _no_room(nbytes: int, device: torch.device, error: Exception) -> DeviceError:
    return DeviceError(
        f"cannot allocate {nbytes:,} bytes on {device} ({str(error).splitlines()[0]}). "
        'Pass another device, such as device="cpu", or fake=True.'
    )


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
        self._uploads = threading.local()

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
                weights.read_chunk(self._container, place, _host_view(self._memory(storage), start, length))
                continue
            shared, offset = memoryview(bytearray(chunk.length)), 0
            weights.read_chunk(self._container, place, shared)
            for storage, _, length in chunk.pieces:
                memory: Any = self._memories[storage]
                if memory.is_cpu:
                    tensors.host_memory(memory.data_ptr(), length)[:] = shared[offset : offset + length]
                offset += length + padding(length)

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
                self._memories[storage] = _moved(self._memory(storage), self._devices[self._kinds[storage].device])

    def _upload_all(self, located: list[Located]) -> None:
        # The allocator may hand out memory that work queued on the current stream still uses.
        for device in {self._memory(pair[0].pieces[0][0]).device for pair in located}:
            torch.cuda.current_stream(device).synchronize()
        self._run(self._upload, located, _MAX_THREADS, _UPLOAD_BYTES)

    def _upload(self, batch: list[Located]) -> None:
        """Each thread reads into a pinned buffer of its own, and copies from it on a stream of its own."""
        if not hasattr(self._uploads, "pinned"):
            self._uploads.pinned = torch.empty(_UPLOAD_BYTES, dtype=torch.uint8, pin_memory=True)
            self._uploads.streams = {}
        pinned, streams = self._uploads.pinned, self._uploads.streams
        offset = 0
        try:
            for chunk, place in batch:
                storage, start, length = chunk.pieces[0]
                weights.read_chunk(self._container, place, _host_view(pinned, offset, length))
                destination = storage_bytes(self._memory(storage))[start : start + length]
                if destination.device not in streams:
                    streams[destination.device] = torch.cuda.Stream(destination.device)
                with torch.cuda.stream(streams[destination.device]):
                    destination.copy_(pinned[offset : offset + length], non_blocking=True)
                offset += length
        finally:
            for stream in streams.values():
                stream.synchronize()
