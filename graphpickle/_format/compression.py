"""Lossless compression of frames and of chunks of tensor data."""

import struct
import threading

import numpy as np
import zstandard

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
_PLANE_LENGTHS = struct.Struct("<III")
_BLOCK = 1 << 17  # floats joined at once, so that the passes over them stay in the cache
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
        self._words = np.empty((2, CHUNK_BYTES // 2), "<u2")

    def scratch(self, count: int, start: int = 0) -> np.ndarray:
        """Two rows of 16-bit words. Fresh arrays of this size would cost a page fault for every 4 KiB."""
        return self._words[:, start : start + count]


_contexts = _Contexts()


def compress_frame(data: bytes, level: int) -> bytes:
    return zstandard.ZstdCompressor(level=level).compress(data)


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
    parts = [_contexts.general.compress(raw)] if codec == ZSTD else _encode_planes(raw, codec)
    return (codec, parts) if sum(map(len, parts)) < len(raw) * _WORTHWHILE else (RAW, [raw])  # type: ignore[return-value]


def decode_chunk(codec: int, stored: memoryview, out: memoryview) -> None:
    if codec == ZSTD:
        out[:] = decompress(stored, len(out))
    elif codec in (PLANES_16, PLANES_32) and len(out) % 4 == 0:
        _decode_planes(stored, codec, out)
    else:
        raise InvalidPayloadError(f"a chunk of tensor data has the unknown codec {codec}")


def _encode_planes(raw: memoryview, codec: int) -> list[bytes | memoryview]:
    """Split floats into the exponent, the sign with seven bits of mantissa, and what remains."""
    count = len(raw) // (2 if codec == PLANES_16 else 4)
    high, rotated = _contexts.scratch(count)
    if codec == PLANES_16:
        high, low = np.frombuffer(raw, "<u2"), np.empty(0, "<u2")
    else:
        low = np.frombuffer(raw, "<u4").astype("<u2")
        np.copyto(high[:-1], np.frombuffer(raw[2:-2], "<u4"), casting="unsafe")  # narrowing keeps the first two bytes
        high[-1] = np.frombuffer(raw[-2:], "<u2")[0]
    exponents = np.right_shift(high, 7, out=rotated).astype(np.uint8)
    rest = high.astype(np.uint8)
    rest &= 0x7F
    rest |= (high > 0x7FFF).view(np.uint8) * np.uint8(0x80)
    planes = [_encode_plane(plane.view(np.uint8).data) for plane in (exponents, rest, low)]
    return [_PLANE_LENGTHS.pack(*map(len, planes)), *planes]


def _encode_plane(plane: memoryview) -> bytes | memoryview:
    # Trained mantissas are noise, but those of weights widened from 16 bits are zeros. A sample tells which.
    middle = len(plane) // 2
    sample = plane[middle : middle + _SAMPLE]
    if len(_contexts.entropy.compress(sample)) >= len(sample) * _WORTHWHILE:
        return plane
    compressed = _contexts.entropy.compress(plane)
    return compressed if len(compressed) < len(plane) else plane


def _decode_planes(stored: memoryview, codec: int, out: memoryview) -> None:
    count = len(out) // (2 if codec == PLANES_16 else 4)
    sizes = (count, count, 0 if codec == PLANES_16 else 2 * count)
    lengths = _PLANE_LENGTHS.unpack_from(stored)
    start = _PLANE_LENGTHS.size
    if start + sum(lengths) != len(stored):
        raise InvalidPayloadError("the planes of a chunk of tensor data do not fill it")
    planes = []
    for length, size in zip(lengths, sizes, strict=True):
        plane = stored[start : start + length]
        planes.append(np.frombuffer(plane if length == size else decompress(plane, size), np.uint8))
        start += length
    exponents, rest, low = planes
    words = np.frombuffer(out, "<u2" if codec == PLANES_16 else "<u4")
    for start in range(0, count, _BLOCK):
        block = slice(start, start + _BLOCK)
        _join_planes(exponents[block], rest[block], low.view("<u2")[block], words[block])


def _join_planes(exponents: np.ndarray, rest: np.ndarray, low: np.ndarray, words: np.ndarray) -> None:
    # numpy is several times faster on whole words of one width than on bytes with a stride, or on mixed widths.
    high, others = _contexts.scratch(len(words))
    np.copyto(high, exponents)
    high <<= 7
    np.copyto(others.view("<i2"), rest.view(np.int8))  # widening a signed byte carries its sign to the top
    others &= 0x807F
    if not len(low):
        np.bitwise_or(high, others, out=words)
        return
    high |= others
    upper, lower = _contexts.scratch(2 * len(words), start=_BLOCK).view("<u4")
    np.copyto(upper, high)
    upper <<= 16
    np.copyto(lower, low)
    np.bitwise_or(upper, lower, out=words)
