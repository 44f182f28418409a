"""Storages to chunks of tensor data and back."""

import bisect
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import xxhash

from graphpickle._format import compression
from graphpickle._format.compression import CHUNK_BYTES
from graphpickle._format.container import ALIGNMENT, ChunkIndex, Container, EncodedChunk, StoredChunk, padding
from graphpickle._format.tables import DATA, Tables
from graphpickle.errors import DamagedPayloadError, InvalidPayloadError
from graphpickle.options import Progress

SMALL_BYTES = 1 << 15  # smaller storages share chunks
_BATCH_BYTES = 4 << 20  # the work handed to a thread at once

T = TypeVar("T")
R = TypeVar("R")


class Chunk(NamedTuple):
    """Part of one large storage, or several whole small ones, each padded to the alignment."""

    pieces: list[tuple[int, int, int]]  # storage, start within it, length
    length: int
    dtype: str | None  # None where small storages share the chunk


def plan_chunks(tables: Tables) -> Iterator[Chunk]:
    """The chunks follow from the storages' sizes alone, so the payload need not say where a storage lies."""
    return itertools.chain.from_iterable(map(_chunks_of, _plan_runs(tables)))


def _chunks_of(run: Chunk) -> Iterator[Chunk]:
    if run.length <= CHUNK_BYTES:
        yield run
        return
    storage, _, nbytes = run.pieces[0]
    for start in range(0, nbytes, CHUNK_BYTES):
        length = min(CHUNK_BYTES, nbytes - start)
        yield Chunk([(storage, start, length)], length, run.dtype)


def _plan_runs(tables: Tables) -> Iterator[Chunk]:
    """The plan, with each large storage still in one piece."""
    stored = tables.storages_from(DATA)
    boundary = bisect.bisect_left(stored, tables.structure_lengths["storages"])
    for storages in (stored[:boundary], stored[boundary:]):
        shared: list[tuple[int, int, int]] = []
        filled = 0
        for storage in storages:
            _, _, nbytes, dtype = tables.storage_kinds[tables.storages[storage]]
            if not nbytes:
                continue
            if nbytes >= SMALL_BYTES:
                yield Chunk([(storage, 0, nbytes)], nbytes, dtype)
                continue
            if filled + nbytes > CHUNK_BYTES:
                yield Chunk(shared, filled, None)
                shared, filled = [], 0
            shared.append((storage, 0, nbytes))
            filled += nbytes + -nbytes % ALIGNMENT
        if shared:
            yield Chunk(shared, filled, None)


def encode_chunks(
    tables: Tables, read: Callable[[int, int, int], memoryview], compress: bool, threads: int, progress: Progress | None
) -> Iterator[EncodedChunk]:
    """`read(storage, start, length)` gives the bytes."""

    def encode(chunk: Chunk) -> EncodedChunk:
        if chunk.dtype:
            raw = read(*chunk.pieces[0])
        else:
            raw, offset = memoryview(bytearray(chunk.length)), 0
            for storage, _, length in chunk.pieces:
                raw[offset : offset + length] = read(storage, 0, length)
                offset += length + -length % ALIGNMENT
        unchanged: tuple[int, list[bytes | memoryview]] = compression.RAW, [raw]
        codec, parts = compression.encode_chunk(raw, chunk.dtype or "") if compress else unchanged
        digest = xxhash.xxh3_64()
        for part in parts:
            digest.update(part)
        return EncodedChunk(codec, parts, digest.intdigest())

    chunks = list(plan_chunks(tables))
    batches = batched(chunks, lambda chunk: chunk.length)
    done, total = 0, sum(chunk.length for chunk in chunks)
    for batch, encoded in zip(batches, in_order(lambda b: list(map(encode, b)), batches, threads), strict=True):
        yield from encoded
        done += sum(chunk.length for chunk in batch)
        if progress:
            progress(done, total)


def locate_chunks(
    container: Container, tables: Tables, *, whole: bool, take_raw: Callable[[Chunk, int], bool] | None = None
) -> list[tuple[Chunk, StoredChunk]]:
    """Pair the plan with the index, before any storage is allocated. Without metadata the plan is not `whole`.

    `take_raw` is offered whole storages that lie raw in the payload, with their offset. Those it takes are left out.
    """
    stored, first = container.chunks(), 0
    located: list[tuple[Chunk, StoredChunk]] = []
    for run in _plan_runs(tables):
        end = first + math.ceil(run.length / CHUNK_BYTES)
        if end > len(stored):
            raise InvalidPayloadError("the storages declare more bytes than the payload can hold")
        if not (take_raw and _is_raw(stored, first, end, run.length) and take_raw(run, stored.offsets[first])):
            for number, chunk in enumerate(_chunks_of(run), first):
                place = stored[number]
                if place.length > chunk.length or (place.codec == compression.RAW and place.length != chunk.length):
                    raise InvalidPayloadError("a storage's declared size is not that of its data")
                located.append((chunk, place))
        first = end
    if whole and first != len(stored):
        raise InvalidPayloadError("there is tensor data that belongs to no storage")
    return located


def _is_raw(stored: ChunkIndex, first: int, end: int, length: int) -> bool:
    full = end - first - 1
    lengths = (CHUNK_BYTES,) * full + (length - full * CHUNK_BYTES,)
    return stored.lengths[first:end] == lengths and stored.codecs[first:end] == (compression.RAW,) * len(lengths)


def read_chunk(container: Container, place: StoredChunk, out: memoryview) -> None:
    if place.codec == compression.RAW:
        container.source.read_into(place.offset, out)
        _check(container, place, out)
    else:
        compression.decode_chunk(place.codec, stored_chunk(container, place), out)


def stored_chunk(container: Container, place: StoredChunk) -> memoryview:
    stored = container.source.read(place.offset, place.length)
    _check(container, place, stored)
    return stored


def _check(container: Container, place: StoredChunk, stored: memoryview) -> None:
    gap = padding(place.length)
    if xxhash.xxh3_64_intdigest(stored) != place.checksum or (
        gap and any(container.source.read(place.offset + place.length, gap))
    ):
        raise DamagedPayloadError(f"the tensor data at byte {place.offset:,} fails its checksum")


def batched(items: Iterable[T], length: Callable[[T], int], limit: int = _BATCH_BYTES) -> list[list[T]]:
    batches: list[list[T]] = []
    filled = limit
    for item in items:
        if filled + length(item) > limit:
            batches.append([])
            filled = 0
        batches[-1].append(item)
        filled += length(item)
    return batches


def in_order(work: Callable[[T], R], items: list[T], threads: int) -> Iterator[R]:
    """Like Executor.map, but with few results waiting at once, so that a slow disk does not fill the memory."""
    if threads < 2 or len(items) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads, "graphpickle") as pool:
        waiting: collections.deque[Future[R]] = collections.deque()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
