"""The index of one model or function: the recipes of its stored traces. Nothing here imports torch."""

from collections.abc import Iterable

import msgpack
import zstandard

MAX_RECIPES = 64
GIVEN = "given"
"""The kind of a part that is known before the trace, and so belongs to every recipe."""

Probe = tuple[str, str]
"""A kind and a subject, which together say how to observe something again in any process."""
Parts = dict[Probe, str]
"""What each probe observed. A recipe is the parts of one trace, in the order in which they are to be observed."""

_MAX_INDEX_BYTES = 1 << 28


def unpack_index(body: bytes) -> list[Parts]:
    """An index that cannot be read is empty."""
    try:
        packed = zstandard.ZstdDecompressor().stream_reader(body).read(_MAX_INDEX_BYTES)
        rows = msgpack.unpackb(packed, unicode_errors="surrogatepass")[:MAX_RECIPES]
        return [{(str(kind), str(subject)): str(text) for kind, subject, text in recipe} for recipe in rows]
    except (zstandard.ZstdError, ValueError, TypeError, KeyError):
        return []


def pack_index(recipes: Iterable[Parts]) -> bytes:
    """Of recipes with the same probes the first is kept, and so are the first when there are too many."""
    distinct: dict[frozenset[Probe], Parts] = {}
    for recipe in recipes:
        distinct.setdefault(frozenset(probe for probe in recipe if probe[0] != GIVEN), recipe)
    rows = [[(*probe, text) for probe, text in recipe.items()] for recipe in distinct.values()]
    return zstandard.compress(msgpack.packb(rows[:MAX_RECIPES], unicode_errors="surrogatepass"))


def merge_indexes(*bodies: bytes) -> bytes:
    return pack_index(recipe for body in bodies for recipe in unpack_index(body))
