"""Lossless compression of frames and of chunks of tensor data."""

import struct
import threading

import numpy as np
import zstandard

from graphpickle._format import planes
from graphpickle.errors import InvalidPayloadError

CHUNK_BYTES = 1 << 20
RAW, ZSTD, PLANES_16, PLANES_32 = range(4)

_FLOAT_CODECS = {
    "bfloat16": PLANES_16,
    "float16": PLANES_16,
    "complex32": PLANES_16,
    "float32": PLANES_32,
    "complex64": PLANES_32,
}
_WIDTHS = {PLANES_16: 2, PLANES_32: 4}
_PLANE_LENGTHS = struct.Struct("<IIII")
_ONE_SEGMENT_OF_LONG_SIZE = b"\xe0"
_SAMPLE = 8192
_WORTHWHILE = 0.97  # a smaller gain is not worth decoding

# Exponents repeat no strings, so searching for matches only costs time: these settings leave the entropy coder.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
)


class _Contexts(threading.local):
    """zstd contexts cost more to make than a small frame does, and cannot be shared between threads."""

    def __init__(self) -> None:
        self.entropy = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.general = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress_frame(data: bytes, level: int) -> bytes:
    return zstandard.ZstdCompressor(level=level).compress(data)


def uncompressed_frame(data: bytes) -> bytes:
    """A zstd frame of raw blocks. The library has no level that leaves zeros as they are."""
    parts = [zstandard.FRAME_HEADER, _ONE_SEGMENT_OF_LONG_SIZE, len(data).to_bytes(8, "little")]
    for start in range(0, len(data), zstandard.BLOCKSIZE_MAX):
        block = data[start : start + zstandard.BLOCKSIZE_MAX]
        is_last = start + len(block) == len(data)
        parts += (len(block) << 3 | is_last).to_bytes(3, "little"), block
    return b"".join(parts)


def decompress(stored: memoryview, length: int) -> bytes:
    """Exactly `length` bytes, whatever the zstd frame claims."""
    try:
        if zstandard.frame_content_size(stored) == length:
            return _contexts.decompressor.decompress(stored, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise InvalidPayloadError(f"compressed data does not decode ({error})") from None
    raise InvalidPayloadError("compressed data is not of its declared length")


def encode_chunk(raw: memoryview, dtype: str) -> tuple[int, list[bytes | memoryview]]:
    """The codec that suits the chunk, and the parts to store."""
    codec = _FLOAT_CODECS.get(dtype, ZSTD) if len(raw) % 4 == 0 else ZSTD
    parts: list[bytes | memoryview] = (
        [_contexts.general.compress(raw)] if codec == ZSTD else _encode_planes(raw, _WIDTHS[codec])
    )
    return (codec, parts) if sum(map(len, parts)) < len(raw) * _WORTHWHILE else (RAW, [raw])


def decode_chunk(codec: int, stored: memoryview, out: memoryview) -> None:
    if codec == ZSTD:
        out[:] = decompress(stored, len(out))
    elif codec in _WIDTHS and len(out) % 4 == 0:
        _decode_planes(stored, _WIDTHS[codec], out)
    else:
        raise InvalidPayloadError(f"a chunk of tensor data has the unknown codec {codec}")


def _encode_planes(raw: memoryview, width: int) -> list[bytes | memoryview]:
    *others, window = planes.split(raw, width)
    parts = [*(_encode_plane(plane.data) for plane in others), window.data]
    return [_PLANE_LENGTHS.pack(*map(len, parts)), *parts]


def _encode_plane(plane: memoryview) -> bytes | memoryview:
    # Trained mantissas are noise, but those of weights widened from 16 bits are zeros. A sample tells which.
    middle = len(plane) // 2
    sample = plane[middle : middle + _SAMPLE]
    if len(_contexts.entropy.compress(sample)) >= len(sample) * _WORTHWHILE:
        return plane
    compressed = _contexts.entropy.compress(plane)
    return compressed if len(compressed) < len(plane) else plane


def _decode_planes(stored: memoryview, width: int, out: memoryview) -> None:
    if len(stored) < _PLANE_LENGTHS.size:
        raise InvalidPayloadError("a chunk of tensor data is too short to hold planes")
    lengths = _PLANE_LENGTHS.unpack_from(stored)
    start = _PLANE_LENGTHS.size
    if start + sum(lengths) != len(stored):
        raise InvalidPayloadError("the planes of a chunk of tensor data do not fill it")
    arrays = []
    for length, size in zip(lengths, planes.sizes(len(out), width, lengths[-1]), strict=True):
        plane = stored[start : start + length]
        arrays.append(np.frombuffer(plane if length == size else decompress(plane, size), np.uint8))
        start += length
    planes.join(planes.Planes(*arrays), out)
