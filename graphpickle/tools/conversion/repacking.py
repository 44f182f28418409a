"""Passes over a payload's tensor data, a few chunks at a time and without torch."""

import functools
import os
from typing import BinaryIO

from graphpickle._format import weights
from graphpickle._format.container import PADDING, StoredChunk, padding
from graphpickle._format.payload import Payload, described_frames, read_payload, write_payload
from graphpickle._format.sources import file_source
from graphpickle.options import Limits, Options, Progress

_THREADS = min(os.cpu_count() or 1, 8)


def verify(file: BinaryIO, limits: Limits, progress: Progress | None) -> None:
    """Every rule of the tables, every checksum, and that each chunk unpacks to its size."""
    with file_source(file) as source:
        payload = read_payload(source, limits, meta=True)
        for kind in payload.container.frames if source.is_remote else ():
            payload.container.stored_frame(kind)
        _check_chunks(payload, progress, unpack=True)


def verify_checksums(file: BinaryIO, limits: Limits) -> None:
    """Those of the weights, which a mapped load skips."""
    with file_source(file) as source:
        _check_chunks(read_payload(source, limits, meta=False), None, unpack=False)


def _check_chunks(payload: Payload, progress: Progress | None, *, unpack: bool) -> None:
    def check(batch: list[tuple[weights.Chunk, StoredChunk]]) -> int:
        for chunk, place in batch:
            if unpack:
                _unpacked(payload, place, chunk.length)
            else:
                weights.stored_chunk(payload.container, place)
        return sum(chunk.length for chunk, _ in batch)

    located = weights.locate_chunks(payload.container, payload.tables, whole=payload.has_metadata)
    done, total = 0, sum(chunk.length for chunk, _ in located)
    for length in weights.in_order(check, weights.batched(located, lambda pair: pair[0].length), _THREADS):
        done += length
        if progress:
            progress(done, total)


def recompress(file: BinaryIO, out: BinaryIO, options: Options, limits: Limits, progress: Progress | None) -> None:
    """The same frames and tensor data, packed anew. Nothing is built, so nothing needs trust or can be left out."""
    with file_source(file) as source:
        _recompress(read_payload(source, limits, meta=True), out, options, limits, progress)


def _recompress(payload: Payload, out: BinaryIO, options: Options, limits: Limits, progress: Progress | None) -> None:
    container = payload.container
    places: dict[tuple[int, int], tuple[StoredChunk, int, int]] = {}
    for chunk, place in weights.locate_chunks(container, payload.tables, whole=True):
        offset = 0
        for storage, start, length in chunk.pieces:
            places[storage, start] = place, chunk.length, offset
            offset += length + padding(length)
    unpacked = functools.lru_cache(2 * _THREADS)(functools.partial(_unpacked, payload))  # small storages share a chunk

    def read(storage: int, start: int, length: int) -> memoryview:
        place, chunk_length, offset = places[storage, start]
        return unpacked(place, chunk_length)[offset : offset + length]

    packed = {kind: container.frame(kind, limits) for kind in container.frames if kind != PADDING}
    frames = described_frames(packed, payload.tables, limits)
    frames.features.update(container.features)  # not all follow from the tags
    chunks = weights.encode_chunks(payload.tables, read, options.compress_weights, _THREADS, progress)
    write_payload(out.write, frames, chunks, container.torch_version, options.compression_level)


def _unpacked(payload: Payload, place: StoredChunk, length: int) -> memoryview:
    out = memoryview(bytearray(length))
    weights.read_chunk(payload.container, place, out)
    return out
