"""The local folder in front of an optional shared store, and the rules for what may be read from them."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from graphpickle.cache.entry import (
    HEAD_BYTES,
    DamagedEntry,
    Entry,
    is_code,
    is_signed,
    listed,
    pack_entry,
    unpack_entry,
)
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.leases import leased
from graphpickle.cache.stores.servers.base import Head
from graphpickle.cache.stores.shared import Refused, SharedStore, Unavailable

log = logging.getLogger("graphpickle.cache")

DEFAULT_PATIENCE_SECONDS = 600.0


@dataclasses.dataclass(frozen=True)
class Found:
    body: bytes
    authentic: bool
    """Signed with the secret, or by the owner of the private folder."""


class Store:
    """Code is read only when authentic, and with a secret so is all else. `copies` and `write` never raise."""

    def __init__(self, folder: Folder, shared: SharedStore | None, secret: bytes | None, ttl: float | None) -> None:
        self.folder, self.shared, self.ttl = folder, shared, ttl
        self._secret = secret
        self._unsent: set[str] = set()
        self._warned: set[str] = set()

    def holds_code(self) -> bool:
        """Whether compiled entries can be kept here. Warns, once, of what a secret would add."""
        if self._secret:
            return True
        remedy = "Pass secret= or set GRAPHPICKLE_CACHE_SECRET"
        if not self.folder.owner_key():
            self._warn_once(
                f"compiled code is not cached: {self.folder.path} is not a private folder of this user. "
                f"{remedy}, or use a folder that only you can write to."
            )
            return False
        if self.shared:
            self._warn_once(f"compiled code is cached locally, not at {self.shared.address}. {remedy} to share it.")
        return True

    @property
    def has_secret(self) -> bool:
        return bool(self._secret)

    def signing_key(self, kind: str) -> bytes | None:
        return self._secret or (None if kind == "graph" else self.folder.owner_key())

    def is_authentic(self, kind: str, data: bytes) -> bool:
        signing_key = self.signing_key(kind)
        return signing_key is not None and is_signed(data, signing_key)

    def shares(self, kind: str) -> bool:
        """Whether entries of this kind go to a server."""
        return self.shared is not None and (self.has_secret or not is_code(kind))

    @contextlib.contextmanager
    def building(self, name: str, patience: float | None = None, *, kind: str = "graph") -> Iterator[None]:
        """Hold this around a second look-up and the build of an entry of `kind`, so that others wait for the result.

        After `patience` seconds of waiting in all, the caller goes on regardless.
        """
        patience = DEFAULT_PATIENCE_SECONDS if patience is None else patience
        deadline = time.monotonic() + patience
        with self.folder.lock(name, patience):
            if self.shared and self.shares(kind):
                with leased(self.shared, name, deadline - time.monotonic()):
                    yield
            else:
                yield

    def copies(self, name: str, kind: str) -> Iterator[Found]:
        """The local copy, then the shared one, which is fetched only if the caller goes on."""
        try:
            data = self.folder.read(name)
        except OSError as error:
            self._warn_once(f"cannot read from the cache folder: {error}", f"read {error.errno}")
            data = None
        local = self._verify(name, kind, data)
        if local:
            yield local
        if self.shared and self.shares(kind):
            try:
                data = self.shared.read(name)
            except Unavailable:
                return
            except Refused as error:
                self._warn_once(f"refused reads count as misses: {error}", f"fetch {error.cause}")
                return
            self._send_unsent(self.shared)
            if data and (fetched := self._verify(name, kind, data)):
                if not local:
                    self._write_locally(name, data)
                yield fetched

    def write(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> None:
        data = self.seal(name, kind, key, body, ttl, vouch)
        self._write_locally(name, data)
        if self.shared and self.shares(kind):
            self._unsent.discard(name)
            try:
                self._send(self.shared, name, data)
            except Unavailable:
                self._unsent.add(name)
            else:
                self._send_unsent(self.shared)

    def seal(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> bytes:
        """The bytes of a new entry, signed if this store can `vouch` for the body."""
        signing_key = self.signing_key(kind) if vouch else None
        return pack_entry(name, kind, key, body, self.ttl if ttl is None else ttl, signing_key)

    def fetch(self, entry: Entry) -> bytes | None:
        """The bytes of one listed copy, unchecked. Like all upkeep, this raises where `copies` would go on."""
        if self.shared and entry.shared:
            return self.shared.read(entry.name)
        return self.folder.peek(entry.name)

    def place(self, name: str, kind: str, data: bytes, local_only: bool) -> None:
        """Keep the bytes of an entry as they are. This raises where `write` would go on."""
        if len(data) <= self.folder.max_bytes:
            self.folder.write(name, data)
        else:
            self.folder.delete(name)
        if self.shared and self.shares(kind) and not local_only:
            self.shared.write(name, data)

    def entries(self, local_only: bool) -> list[Entry]:
        found = self.folder.entries()
        if self.shared and not local_only:
            for name in self.shared.names():
                if head := self.shared.head(name):
                    found.append(dataclasses.replace(listed(name, *head), shared=True))
        return found

    def delete(self, entry: Entry) -> None:
        if self.shared and entry.shared:
            self.shared.delete(entry.name)
        else:
            self.folder.delete(entry.name)

    def _verify(self, name: str, kind: str, data: bytes | None) -> Found | None:
        if data is None:
            return None
        try:
            entry, body = unpack_entry(name, data)
        except DamagedEntry as error:
            log.warning("cache entry %s is damaged and counts as a miss: %s", name[:12], error)
            return None
        if entry.expired:
            return None
        authentic = self.is_authentic(kind, data)
        if not authentic and (self._secret or is_code(kind)):
            signer = "with this cache's secret" if self._secret else "by the owner of this folder"
            log.warning("cache entry %s is not signed %s and counts as a miss", name[:12], signer)
            return None
        return Found(body, authentic)

    def _write_locally(self, name: str, data: bytes) -> None:
        try:
            if len(data) <= self.folder.max_bytes:
                self.folder.write(name, data)
                return
            log.warning("an entry of %d bytes is over max_bytes=%d and is not kept", len(data), self.folder.max_bytes)
        except OSError as error:
            self._warn_once(f"cannot write to the cache folder: {error}", f"write {error.errno}")
        with contextlib.suppress(OSError):
            self.folder.delete(name)  # The value that this one should have replaced.

    def _send(self, shared: SharedStore, name: str, data: bytes) -> None:
        try:
            shared.write(name, data)
        except Refused as error:
            self._warn_once(f"refused entries stay in the local folder: {error}", f"send {error.cause}")

    def _send_unsent(self, shared: SharedStore) -> None:
        """Catch up on what was written while the server was away. Each entry gets this one more try."""
        while self._unsent and shared.takes_writes:
            try:
                name = self._unsent.pop()
            except KeyError:  # Another thread took the last.
                return
            try:
                head = shared.head(name)
            except Unavailable:
                self._unsent.add(name)
                return
            except Refused:
                continue
            with contextlib.suppress(OSError, DamagedEntry, Unavailable):
                data = self.folder.peek(name)
                if data and head != Head(data[:HEAD_BYTES], len(data)):  # The first try may have arrived, late.
                    self._send(shared, name, data)

    def _warn_once(self, message: str, topic: str = "") -> None:
        """`topic` stands for all the messages that have one cause."""
        topic = topic or message
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)
