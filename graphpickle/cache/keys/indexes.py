"""An index lists the manifests of one function or model. Here they are opaque, so that stores need no torch."""

from collections.abc import Iterable

import msgpack
import zstandard

MAX_MANIFESTS = 1024
_MAX_INDEX_BYTES = 1 << 28

Index = dict[str, bytes]
"""Packed manifests, the newest first, each under a hash of the dependencies that it lists."""


def unpack_index(body: bytes) -> Index:
    """An index that cannot be read is empty."""
    try:
        index = msgpack.unpackb(zstandard.ZstdDecompressor().stream_reader(body).read(_MAX_INDEX_BYTES))
        return {name: packed for name, packed in list(index.items())[:MAX_MANIFESTS] if isinstance(packed, bytes)}
    except (zstandard.ZstdError, ValueError, TypeError, AttributeError):
        return {}


def pack_index(indexes: Iterable[Index]) -> bytes:
    """Of manifests with the same dependencies the first is kept, and so are the first when there are too many."""
    merged: Index = {}
    room = _MAX_INDEX_BYTES // 2
    for index in indexes:
        for name, packed in index.items():
            if name not in merged and len(merged) < MAX_MANIFESTS and len(packed) < room:
                merged[name] = packed
                room -= len(packed)
    return zstandard.compress(msgpack.packb(merged))


def merge_indexes(*bodies: bytes) -> bytes:
    """Indexes that another release wrote cannot be merged, and the last of them stays as it is."""
    indexes = list(map(unpack_index, bodies))
    return pack_index(indexes) if any(indexes) else bodies[-1]
