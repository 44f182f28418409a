"""The objects that users `put` in a cache, and the keys that they are found by."""

import logging
from collections.abc import Mapping
from typing import Any

from graphpickle._format.redaction import hide_secrets
from graphpickle.cache.entry import SAVED, Entry, entry_name
from graphpickle.cache.stores.store import Store
from graphpickle.errors import GraphPickleError, LimitError, PayloadError, UsageError

log = logging.getLogger("graphpickle.cache")

ABSENT = object()


class SavedObject:
    """Reads and writes the object under one key of `put` and `get`.

    The entry's name is the hash of a string key, or the name of an Entry. For any other key it is the hash of the key's
    fingerprint, which covers the values of its weights.
    """

    def __init__(self, store: Store, key: object) -> None:
        self._store, self._key = store, key
        if isinstance(key, str):
            self.name = entry_name("text", key)
            self._label = hide_secrets(key)
        elif isinstance(key, Entry):
            if key.kind != SAVED:
                raise UsageError(f"the key is an entry of kind {key.kind!r}", remedy="Pass one that `put` stored.")
            self.name, self._label = key.name, key.key
        else:
            from graphpickle.tools.fingerprint import fingerprint

            digest = fingerprint(key, weights=True)
            self.name, self._label = entry_name("fingerprint", digest), f"{type(key).__name__} {digest}"

    def __str__(self) -> str:
        """For logs and errors, which never quote a key. `graphpickle cache list` shows these digits beside it."""
        return f"the key {self.name[:12]}"

    def read(self, load_arguments: Mapping[str, Any]) -> Any:
        """The object, or ABSENT."""
        from graphpickle.pickler import loads

        try:
            found = self._store.latest(self.name)
            payload = found.body if found else self._first_release_payload(load_arguments)
            return ABSENT if payload is None else loads(payload, **load_arguments)
        except LimitError:
            raise
        except PayloadError as error:
            log.warning("the entry of %s cannot be loaded and counts as a miss: %s", self, error)
            return ABSENT

    def write(self, payload: bytes, ttl: float | None) -> None:
        self._store.write(self.name, SAVED, self._label, payload, ttl)

    def replace(self, payload: bytes, ttl: float | None) -> None:
        """Like `write`, but also expire this key's entry from release 0.1, or `read` would return that after `ttl`."""
        self.write(payload, ttl)
        if (name := self._first_release_name()) and (found := self._store.latest(name)):
            from graphpickle.cache.checkpoints import holds_data, is_same_checkpoint

            try:
                is_ours = holds_data(found.body) and is_same_checkpoint(self._key, found.body, {})
            except GraphPickleError:
                return
            if is_ours:
                self._store.write(name, SAVED, self._label, b"", ttl=1e-9)

    def _first_release_name(self) -> str | None:
        """The entry's name in release 0.1, whose keys left out the values of weights. None if the name is the same."""
        if isinstance(self._key, str | Entry):
            return None
        from graphpickle.tools.fingerprint import fingerprint

        name = entry_name("fingerprint", fingerprint(self._key))
        return None if name == self.name else name

    def _first_release_payload(self, load_arguments: Mapping[str, Any]) -> bytes | None:
        """In release 0.1 all checkpoints of a model shared a name, so its entry is used only if the weights match."""
        name = self._first_release_name()
        if name is None or (found := self._store.latest(name)) is None:
            return None
        from graphpickle.cache.checkpoints import holds_data, is_same_checkpoint

        if not holds_data(found.body) or is_same_checkpoint(self._key, found.body, load_arguments):
            return found.body
        self._store.warn_once(
            f"cache entry {name[:12]} is for this graph, but may be for another checkpoint, so it counts as a miss. "
            "To read it all the same, pass its item of entries() as the key."
        )
        return None
