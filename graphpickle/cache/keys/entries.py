"""The stored traces of one function or model, and finding the one that fits the present.

What a trace depends on is known only after tracing, so an index lists the manifests of earlier traces. An entry's key
is the hash of all that its manifest observes. A wrong or outdated index can therefore cause a miss, but no wrong hit.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.dynamo.preparations import Preparation
from graphpickle.cache.entry import entry_name
from graphpickle.cache.keys import manifests
from graphpickle.cache.keys.dependencies import Processor
from graphpickle.cache.keys.indexes import pack_index, unpack_index
from graphpickle.cache.keys.manifests import Key, Manifest, Observations, Stage
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.stores.store import Found, Store

NOTHING_STORED = "nothing is stored for this name and layout of submodules"
_ABSENT = "absent"

_locks: contextvars.ContextVar[tuple[contextlib.ExitStack, ...]] = contextvars.ContextVar("locks", default=())


@dataclasses.dataclass
class Match:
    key: Key
    found: Found
    """The entry, decrypted."""
    dependencies: list[Dependency]
    observer: Observer


class Entries:
    def __init__(self, store: Store, kind: str, label: str, family: str, observer: Observer) -> None:
        """`family` tells this function or model from others, and `observer` has been given the settings."""
        self.observer, self.label = observer, label
        self.index_name = entry_name(kind, family)
        self._store, self._kind, self._index_kind = store, kind, f"{kind} index"
        self._start = Key().extended(self.index_name, sorted(observer.given.items()))
        self._manifests: list[Manifest] = []
        """Those of the latest search."""
        self._prepared: set[Dependency] = set()

    def search(self) -> Iterator[Match]:
        """The entries that fit, from the nearest copy of the index first."""
        self._manifests, tried = [], set()
        for position, index in enumerate(self._store.copies(self.index_name, self._index_kind)):
            self.observer.may_import = index.authentic
            listed = readable_manifests(index.body)
            self._manifests += listed
            # Oldest first, so that a program meets its variants in the order in which it once made them.
            for manifest in sorted(reversed(listed), key=lambda manifest: -manifest.rank):
                key, observations = self._observe(manifest, to_the_end=False)
                if key is None or key in tried:
                    continue
                tried.add(key)
                for found in read_entry(self._store, self._kind, key):
                    if position:
                        self._list(manifest)
                    yield Match(
                        key, found, [dependency for dependency, _, _ in observations], self._observer_for(manifest)
                    )

    def explain_miss(self) -> tuple[list[str], set[Dependency]]:
        """How the present differs from the nearest manifest of the latest search, and all that differs from any."""
        reasons, fewest, differing = [NOTHING_STORED], None, set[Dependency]()
        for manifest in reversed(self._manifests):
            if manifest.bypass:
                reasons = reasons if fewest is not None else [f"it cannot be cached: {manifest.bypass}"]
                continue
            observations = self._observe(manifest, to_the_end=True)[1]
            changes = [change for change in observations if change[1] != manifests.shortened(change[2])]
            differing.update(dependency for dependency, _, _ in changes)
            differing.update(observations[position][0] for position in manifest.varied if position < len(observations))
            found = self._changed_settings(manifest) + _explained(changes, manifest)
            if fewest is None or len(found) <= fewest:
                fewest, reasons = len(found), found or ["the entry was evicted, has expired or cannot be used"]
        return reasons, differing

    def key_and_manifest(self, stages: list[Observations], observer: Observer) -> tuple[Manifest, Key]:
        rank = max((needed.rank() for needed in stages[0] if isinstance(needed, Processor)), default=0)
        return Manifest.of(self._start, stages, observer.words, observer.is_by_name, observer.given, rank)

    def add(self, manifest: Manifest | None, key: Key, body: bytes) -> None:
        """Without a manifest, the entry can be found only by its key."""
        write_entry(self._store, self._kind, self.label, key, body)
        if manifest:
            self._list(manifest)

    def note_bypass(self, reason: str) -> None:
        """Tell later processes why they find no entry."""
        self._list(Manifest.for_bypass(reason))

    def withdraw(self, key: Key) -> None:
        """An entry that has expired replaces every copy, wherever this cache may write."""
        self._store.write(key.name, self._kind, self.label, b"", ttl=1e-3)

    @contextlib.contextmanager
    def building(self, case: str) -> Iterator[None]:
        """Hold this while searching again and tracing, so that other processes with the same `case` wait.

        One that has waited for a builder and still has to trace keeps nobody waiting. Ranks whose code differs would
        otherwise compile one after the other.
        """
        before = self._local_index()
        with contextlib.ExitStack() as lock:
            lock.enter_context(self._store.building(self._start.extended(case).name, kind=self._kind))
            if self._local_index() != before:
                lock.close()
            token = _locks.set((*_locks.get(), lock))
            try:
                yield
            finally:
                _locks.reset(token)

    def _observer_for(self, manifest: Manifest) -> Observer:
        observer = self.observer.for_words(manifest.words, manifest.is_by_name)
        observer.may_import = self.observer.may_import
        return observer

    def _observe(self, manifest: Manifest, to_the_end: bool) -> tuple[Key | None, list[tuple[Dependency, str, str]]]:
        """The key, unless the manifest is for other inputs or code, and each dependency with its old and new text."""
        observer, observations = self._observer_for(manifest), list[tuple[Dependency, str, str]]()
        key = manifests.key_for_words(self._start, manifest.words, manifest.is_by_name)
        for sealed in () if manifest.bypass else (None, *manifest.sealed):
            if sealed is None:
                stage = manifest.first
            elif (packed := key.unseal(sealed)) is not None:
                stage = Stage(*manifests.unpack(packed))
            else:
                return None, observations
            texts = []
            for dependency, before in zip(stage.dependencies(), stage.seen, strict=True):
                try:
                    texts.append(
                        self._prepare(dependency) if isinstance(dependency, Preparation) else observer(dependency)
                    )
                except Exception:
                    if not to_the_end:
                        return None, observations
                    texts.append(_ABSENT)
                observations.append((dependency, before, texts[-1]))
            key = key.extended(stage.packed, texts)
        return None if manifest.bypass else key, observations

    def _prepare(self, preparation: Preparation) -> str:
        if preparation not in self._prepared:
            preparation.observe(self.observer)
            self._prepared.add(preparation)
            self.observer.forget()
        return "done"

    def _changed_settings(self, manifest: Manifest) -> list[str]:
        then, now = manifests.unpack(manifest.settings), self.observer.given
        pairs = {name: (then.get(name, _ABSENT), manifests.shortened(now.get(name, _ABSENT))) for name in then | now}
        return [f"{name}: was {before}, is {after}" for name, (before, after) in pairs.items() if before != after]

    def _local_index(self) -> bytes | None:
        """It changes with every new entry, whose manifest goes first."""
        return next((index.body for index in self._store.copies(self.index_name, self._index_kind)), None)

    def _list(self, manifest: Manifest) -> None:
        with self._store.folder.lock(self.index_name):
            copies = list(self._store.copies(self.index_name, self._index_kind))
            indexes, identity = [unpack_index(copy.body) for copy in copies], manifest.identity()
            for index in indexes:
                if identity in index and (older := _readable(index[identity])) and older.identity() == identity:
                    manifest = manifest.succeeding(older)
            # Manifests of unknown origin are kept for others' sake, but must not be passed off as the owner's.
            is_vouched = all(copy.authentic for copy in copies)
            body = pack_index([{identity: manifest.pack()}, *indexes])
            self._store.write(self.index_name, self._index_kind, self.label, body, vouch=is_vouched)


def read_entry(store: Store, kind: str, key: Key) -> Iterator[Found]:
    """Each copy of an entry, decrypted."""
    for found in store.copies(key.name, kind):
        if (body := key.unseal(found.body)) is not None:
            yield Found(body, found.authentic)


def write_entry(store: Store, kind: str, label: str, key: Key, body: bytes) -> None:
    store.write(key.name, kind, label, key.seal(body))


def keep_nobody_waiting() -> None:
    """Give up the locks of this thread's `building`."""
    for lock in _locks.get():
        lock.close()


def readable_manifests(index: bytes) -> list[Manifest]:
    return [manifest for packed in unpack_index(index).values() if (manifest := _readable(packed))]


def _readable(packed: bytes) -> Manifest | None:
    """None for a damaged manifest, which must not hide the others."""
    try:
        manifest = Manifest.unpack(packed)
        is_whole = len(manifest.first.dependencies()) == len(manifest.first.seen) and type(manifest.rank) is int
        return manifest if is_whole and type(manifests.unpack(manifest.settings)) is dict else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _explained(changes: list[tuple[Dependency, str, str]], manifest: Manifest) -> list[str]:
    """One line for each distinct change. A class differs whenever a member does, so the member's line comes first."""
    distinct: dict[object, str] = {}
    for dependency, before, now in sorted(changes, key=lambda change: change[1].startswith("class ")):
        after, is_hash = manifests.shortened(now), "#" in before
        line = f"{manifests.explain(dependency, manifest.words)}: was {before}, is {after}"
        distinct.setdefault((before, after) if is_hash and before.startswith(("class ", "code ")) else line, line)
    return list(distinct.values())
