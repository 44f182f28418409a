"""The stored traces of one model or function, and finding the one that fits the present.

What a trace depends on is known only after tracing. An index therefore lists recipes: the probes that earlier traces
needed. An entry's name is a hash of all that its probes observed, so a wrong or outdated index can only cause a miss.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
from collections.abc import Iterator

import msgpack

from graphpickle.cache.entry import entry_name
from graphpickle.cache.keys.indexes import GIVEN, Parts, pack_index, unpack_index
from graphpickle.cache.keys.probes import PREPARATION, Prober
from graphpickle.cache.stores.store import Found, Store

_UNREADABLE = "unreadable"

_locks: contextvars.ContextVar[tuple[contextlib.ExitStack, ...]] = contextvars.ContextVar("locks", default=())


@dataclasses.dataclass
class Match:
    name: str
    found: Found
    parts: Parts


class Variants:
    def __init__(self, store: Store, kind: str, label: str, family: str, prober: Prober) -> None:
        """`prober` holds the given parts."""
        self.reasons: list[str] = []
        """Why the latest search found nothing."""
        self._store, self._kind, self._label, self._prober = store, kind, label, prober
        self._index = entry_name(kind, label, family)

    @contextlib.contextmanager
    def building(self, case: str = "") -> Iterator[None]:
        """Hold this while searching again and tracing, so that other processes with the same `case` wait.

        One that has waited for a builder and still has to trace keeps nobody waiting. Ranks whose code differs would
        otherwise compile one after the other.
        """
        before = self._local_index()
        with contextlib.ExitStack() as lock:
            lock.enter_context(self._store.building(entry_name(self.name_of({}), case), kind=self._kind))
            if self._local_index() != before:
                lock.close()
            token = _locks.set((*_locks.get(), lock))
            try:
                yield
            finally:
                _locks.reset(token)

    def search(self) -> Iterator[Match]:
        """Entries that fit, nearest copy first."""
        self.reasons = ["nothing is stored for this name and layout of submodules"]
        fewest, tried = None, set()
        for position, index in enumerate(self._store.copies(self._index, f"{self._kind} index")):
            self._prober.may_import = index.authentic
            recipes = unpack_index(index.body)
            for recipe in recipes:  # These change what the other probes see.
                self._observe({probe: text for probe, text in recipe.items() if probe[0] == PREPARATION})
            # Oldest first, so that a program meets its variants in the order in which it once made them.
            for recipe in reversed(recipes):
                parts = self._observe(recipe)
                name = self.name_of(parts)
                if name not in tried and _UNREADABLE not in parts.values():
                    tried.add(name)
                    for found in self._store.copies(name, self._kind):
                        if position:
                            self._remember(parts)
                        yield Match(name, found, parts)
                changes = _differences(recipe, {**self._prober.given, **parts})
                if fewest is None or len(changes) <= fewest:
                    fewest = len(changes)
                    self.reasons = changes or ["the entry was evicted, has expired or cannot be used"]

    def add(self, observed: Parts, body: bytes, *, listed: bool = True) -> str:
        """Returns the entry's name. One that is not `listed` can be found by that alone."""
        name = self.name_of(observed) if listed else entry_name(self.name_of(observed), "unlisted")
        self._store.write(name, self._kind, self._label, body)
        if listed:
            self._remember(observed)
        return name

    def withdraw(self, name: str) -> None:
        """An entry that has expired replaces every copy, wherever this cache may write."""
        self._store.write(name, self._kind, self._label, b"", ttl=1e-3)

    def name_of(self, observed: Parts) -> str:
        rows = sorted((*probe, text) for probe, text in {**self._prober.given, **observed}.items())
        return entry_name(self._index, hashlib.sha256(msgpack.packb(rows, unicode_errors="surrogatepass")).hexdigest())

    def _observe(self, recipe: Parts) -> Parts:
        parts = {}
        for probe in recipe:
            if probe[0] != GIVEN:
                try:
                    parts[probe] = self._prober(probe)
                except Exception:  # The recipe is for other inputs or other code.
                    parts[probe] = _UNREADABLE
        return parts

    def _local_index(self) -> bytes | None:
        """It changes with every new entry, whose recipe goes first."""
        return next((index.body for index in self._store.copies(self._index, f"{self._kind} index")), None)

    def _remember(self, observed: Parts) -> None:
        kind = f"{self._kind} index"
        with self._store.folder.lock(self._index):
            # Recipes of unknown origin are kept for others' sake, but must not be passed off as the owner's.
            copies = list(self._store.copies(self._index, kind))
            older = [recipe for index in copies for recipe in unpack_index(index.body)]
            body = pack_index([{**self._prober.given, **observed}, *older])
            self._store.write(self._index, kind, self._label, body, vouch=all(index.authentic for index in copies))


def keep_nobody_waiting() -> None:
    """Give up what this thread's `building` holds."""
    for lock in _locks.get():
        lock.close()


def _differences(then: Parts, now: Parts) -> list[str]:
    changes = []
    for probe in {**then, **now}:
        before, after = then.get(probe, "absent"), now.get(probe, "absent")
        if before != after:
            kind, subject = probe
            name = subject if kind == GIVEN else f"{kind} {subject.partition(' | ')[0]}".strip()
            changes.append(f"{name}: was {before}, is {after}")
    return changes
