"""The local folder in front of an optional shared store, and the rules for what may be read from them."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

from graphpickle.cache.entry import (
    DamagedEntry,
    Entry,
    is_code,
    is_signed,
    listed,
    pack_entry,
    read_header,
    unpack_entry,
)
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.shared import SharedStore, Unavailable

log = logging.getLogger("graphpickle.cache")

DEFAULT_PATIENCE_SECONDS = 600.0


@dataclasses.dataclass(frozen=True)
class Found:
    body: bytes
    authentic: bool
    """Signed with the secret, or by the owner of the private folder."""


class Store:
    """An entry of kind "compiled" holds code, and so does its index: both are read only when authentic."""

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
        with self.folder.lock(name, DEFAULT_PATIENCE_SECONDS if patience is None else patience):
            yield

    def copies(self, name: str, kind: str) -> Iterator[Found]:
        """The local copy, then the shared one, which is fetched only if the caller goes on."""
        try:
            data = self.folder.read(name)
        except OSError as error:
            log.warning("cannot read from the cache folder: %s", error)
            data = None
        local = self._verify(name, kind, data)
        if local:
            yield local
        if self.shared and self.shares(kind):
            try:
                data = self.shared.ask(lambda server: server.read(name))
            except Unavailable:
                return
            self._send_unsent()
            if data and (fetched := self._verify(name, kind, data)):
                if not local:
                    self._write_locally(name, data)
                yield fetched

    def write(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> None:
        data = self.seal(name, kind, key, body, ttl, vouch)
        self._write_locally(name, data)
        if self.shared and self.shares(kind):
            self._unsent.discard(name)
            if self._send(name, data):
                self._send_unsent()

    def seal(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> bytes:
        """The bytes of a new entry, signed if this store can `vouch` for the body."""
        signing_key = self.signing_key(kind) if vouch else None
        return pack_entry(name, kind, key, body, self.ttl if ttl is None else ttl, signing_key)

    def fetch(self, entry: Entry) -> bytes | None:
        """The bytes of one listed copy, unchecked. Like all upkeep, this raises where `copies` would go on."""
        if self.shared and entry.shared:
            return self.shared.ask(lambda server: server.read(entry.name))
        return self.folder.peek(entry.name)

    def place(self, name: str, kind: str, data: bytes, local_only: bool) -> None:
        """Keep the bytes of an entry as they are. This raises where `write` would go on."""
        if len(data) <= self.folder.max_bytes:
            self.folder.write(name, data)
        else:
            self.folder.delete(name)
        if self.shared and self.shares(kind) and not local_only:
            self.shared.ask(lambda server: server.write(name, data, read_header(name, data).expires))

    def entries(self, local_only: bool) -> list[Entry]:
        found = self.folder.entries()
        if self.shared and not local_only:
            for name in self.shared.ask(lambda server: server.names()):
                if head := self.shared.ask(lambda server, name=name: server.head(name)):  # type: ignore[misc]
                    found.append(dataclasses.replace(listed(name, *head), shared=True))
        return found

    def delete(self, entry: Entry) -> None:
        if self.shared and entry.shared:
            self.shared.ask(lambda server: server.delete(entry.name))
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
            log.warning("cannot write to the cache folder: %s", error)
        with contextlib.suppress(OSError):
            self.folder.delete(name)  # The value that this one should have replaced.

    def _send(self, name: str, data: bytes) -> bool:
        assert self.shared
        expires = read_header(name, data).expires
        try:
            self.shared.ask(lambda server: server.write(name, data, expires))
        except Unavailable:
            self._unsent.add(name)
            return False
        return True

    def _send_unsent(self) -> None:
        """Catch up on what was written while the shared store was away."""
        for name in list(self._unsent):
            self._unsent.discard(name)
            with contextlib.suppress(OSError, DamagedEntry):
                if (data := self.folder.read(name)) and not self._send(name, data):
                    return

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
