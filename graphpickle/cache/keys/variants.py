"""The stored traces of one model or function, and finding the one that fits the present.

What a trace depends on is known only after tracing. An index therefore lists recipes: the probes that earlier traces
needed. An entry's name is a hash of all that its probes observed, so a wrong or outdated index can only cause a miss.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import msgpack
import zstandard

from graphpickle.cache.entry import entry_name
from graphpickle.cache.keys.reads import Probe
from graphpickle.cache.stores.store import Found, Store

MAX_RECIPES = 64
GIVEN = "given"
"""The kind of a part that is known before the trace, and so belongs to every recipe."""

_MAX_INDEX_BYTES = 1 << 28
_UNREADABLE = "unreadable"

Parts = dict[Probe, str]
Observer = Callable[[Probe, bool], str]
"""Takes a probe and whether its index is authentic."""


@dataclasses.dataclass
class Match:
    found: Found
    parts: Parts


class Variants:
    def __init__(self, store: Store, kind: str, label: str, family: str, given: Mapping[str, str]) -> None:
        self.reasons: list[str] = []
        """Why the latest search found nothing."""
        self._store, self._kind, self._label = store, kind, label
        self._index = entry_name(kind, label, family)
        self._given = {(GIVEN, name): text for name, text in given.items()}

    def building(self, case: str = "") -> contextlib.AbstractContextManager[None]:
        """Hold this while tracing, so that other processes with the same `case` wait for the result."""
        return self._store.folder.lock(entry_name(self._name(self._given), case))

    def search(self, observe: Observer) -> Iterator[Match]:
        """Entries that fit, nearest copy first."""
        self.reasons = ["nothing is stored for this name and layout of submodules"]
        fewest, seen, tried = None, dict(self._given), set()
        for position, index in enumerate(self._store.copies(self._index, f"{self._kind} index")):
            for recipe in _unpack(index.body):
                for probe in recipe:
                    if probe not in seen and probe[0] != GIVEN:
                        seen[probe] = _try(observe, probe, index.authentic)
                parts = {**self._given, **{probe: seen[probe] for probe in recipe if probe[0] != GIVEN}}
                name = self._name(parts)
                if name not in tried and _UNREADABLE not in parts.values():
                    tried.add(name)
                    for found in self._store.copies(name, self._kind):
                        if position:
                            self._remember(parts)
                        yield Match(found, parts)
                changes = _differences(recipe, parts)
                if fewest is None or len(changes) < fewest:
                    fewest = len(changes)
                    self.reasons = changes or ["the entry was evicted, has expired or cannot be used"]

    def add(self, observed: Parts, body: bytes) -> None:
        parts = {**self._given, **observed}
        self._store.write(self._name(parts), self._kind, self._label, body)
        self._remember(parts)

    def _remember(self, parts: Parts) -> None:
        kind = f"{self._kind} index"
        with self._store.folder.lock(self._index):
            # Recipes of unknown origin are kept for others' sake, but must not be passed off as the owner's.
            copies = list(self._store.copies(self._index, kind))
            recipes: dict[frozenset[Probe], Parts] = {}
            for recipe in [parts, *(recipe for index in copies for recipe in _unpack(index.body))]:
                recipes.setdefault(frozenset(probe for probe in recipe if probe[0] != GIVEN), recipe)
            rows = [[(*probe, text) for probe, text in recipe.items()] for recipe in recipes.values()]
            body = zstandard.compress(msgpack.packb(rows[:MAX_RECIPES], unicode_errors="surrogatepass"))
            self._store.write(self._index, kind, self._label, body, vouch=all(index.authentic for index in copies))

    def _name(self, parts: Parts) -> str:
        return entry_name(self._index, *(field for probe, text in sorted(parts.items()) for field in (*probe, text)))


def _try(observe: Observer, probe: Probe, authentic: bool) -> str:
    try:
        return observe(probe, authentic)
    except Exception:  # The recipe is for other inputs or other code.
        return _UNREADABLE


def _unpack(body: bytes) -> list[Parts]:
    try:
        packed = zstandard.ZstdDecompressor().stream_reader(body).read(_MAX_INDEX_BYTES)
        rows = msgpack.unpackb(packed, unicode_errors="surrogatepass")[:MAX_RECIPES]
        return [{(str(kind), str(subject)): str(text) for kind, subject, text in recipe} for recipe in rows]
    except (zstandard.ZstdError, ValueError, TypeError, KeyError):
        return []


def _differences(then: Parts, now: Parts) -> list[str]:
    changes = []
    for probe in {**then, **now}:
        before, after = then.get(probe, "absent"), now.get(probe, "absent")
        if before != after:
            kind, subject = probe
            name = subject if kind == GIVEN else f"{kind} {subject}"
            changes.append(f"{name}: was {before}, is {after}")
    return changes
