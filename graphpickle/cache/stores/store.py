"""The two levels of a cache, a local folder and an optional server, and the checks on what is read from them."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator

from graphpickle.cache.entry import (
    SAVED,
    DamagedEntry,
    Entry,
    entry_name,
    is_code,
    is_manifest,
    is_signed,
    listed,
    pack_entry,
    read_header,
    unpack_entry,
    version_of,
)
from graphpickle.cache.keys.indexes import merge_indexes
from graphpickle.cache.stores.folder import Folder, Note, is_full
from graphpickle.cache.stores.leases import leased
from graphpickle.cache.stores.servers.base import Head
from graphpickle.cache.stores.shared import Refused, SharedStore, Unavailable

log = logging.getLogger("graphpickle.cache")

DEFAULT_PATIENCE_SECONDS = 600.0
SET_THE_SECRET = "set GRAPHPICKLE_CACHE_SECRET"


@dataclasses.dataclass(frozen=True)
class Found:
    """An entry that has passed the store's checks."""

    body: bytes
    authentic: bool
    """Signed with the secret, or by the owner of the private folder."""


class Store:
    """Reads and writes entries. Compiled code must be signed to be read, and with a secret every entry must.

    `copies`, `latest` and `write` never raise: a failure of the folder or the server is a warning.
    """

    def __init__(self, folder: Folder, shared: SharedStore | None, secret: bytes | None, ttl: float | None) -> None:
        self.folder, self.shared, self.ttl = folder, shared, ttl
        self._secret = secret
        self._unsent: set[str] | None = None
        """The names that this process has yet to try sending. None until the folder's notes have been read."""
        self._warned: set[str] = set()

    def holds_code(self) -> bool:
        """Whether compiled entries can be signed, and so cached. Warns once if they cannot be cached or shared."""
        if self._secret:
            return True
        if obstacle := self.why_no_owner_key():
            self.warn_once(f"compiled code is not cached: {obstacle}", "no owner key")
            return False
        if self.shared:
            address = self.shared.address
            self.warn_once(f"compiled code is cached locally, not at {address}. To share it, {SET_THE_SECRET}.")
        return True

    def why_no_owner_key(self) -> str | None:
        """The cause and its remedy, or None if the folder has an owner key to sign with."""
        try:
            if self.folder.owner_key():
                return None
        except OSError as error:
            remedy = "Free some space" if is_full(error) else f"Use a folder that you can write to, or {SET_THE_SECRET}"
            return f"cannot write the signing key in {self.folder.path}: {error.strerror or error}. {remedy}."
        return (
            f"{self.folder.path} is not a private folder of this user. "
            f"Use a folder that only you can write to, or {SET_THE_SECRET}."
        )

    @property
    def has_secret(self) -> bool:
        return bool(self._secret)

    def signing_key(self, kind: str) -> bytes | None:
        """The secret, or else the folder's owner key. What `put` stores is signed only with a secret."""
        if self._secret or kind == SAVED:
            return self._secret
        try:
            return self.folder.owner_key()
        except OSError:
            return None

    def is_authentic(self, kind: str, data: bytes) -> bool:
        signing_key = self.signing_key(kind)
        return signing_key is not None and is_signed(data, signing_key)

    def shares(self, kind: str) -> bool:
        """Whether entries of this kind go to a server."""
        return self.shared is not None and (self.has_secret or not is_code(kind))

    @contextlib.contextmanager
    def building(self, name: str, patience: float | None = None, *, kind: str = SAVED) -> Iterator[None]:
        """Lock an entry while building it, so that other threads, processes and machines wait for the result.

        Look the entry up again inside the block, since the previous holder may have built it. After waiting for
        `patience` seconds, the caller enters without the lock.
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
        """Yield the local copy of an entry, and then the server's, which is fetched only if the caller asks for it.

        This is for results, whose name hashes all their inputs so that no copy can be stale, and for manifests.
        """
        local = self._verify(name, kind, self._read_locally(name))
        if local:
            yield local
        if self.shared and self.shares(kind):
            fetched = None
            with self._tolerating_failed_reads():
                data = self.shared.read(name)
                if data and (fetched := self._verify(name, kind, data)) and not local:
                    self._write_locally(name, data)
                self._send_unsent(self.shared)
            if fetched:
                yield fetched

    def latest(self, name: str) -> Found | None:
        """The current value of an entry that `put` wrote, which another machine may have overwritten or cleared."""
        if not self.shared:
            return self._verify(name, SAVED, self._read_locally(name))
        self._send_unsent(self.shared)
        data = self._read_locally(name)
        found = self._verify(name, SAVED, data)
        with self._tolerating_failed_reads():
            if data and found:
                if not self._is_outdated(name, data, self.shared.head(name)):
                    return found
                self._replace_copy(name, data, None)
                data = found = None
            fetched = self.shared.read(name)
            if found := self._verify(name, SAVED, fetched):
                self._replace_copy(name, data, fetched)
        return found

    def write(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> None:
        """Store an entry in the folder and on the server. During an outage it is marked, and is sent later."""
        data = self.seal(name, kind, key, body, ttl, vouch)
        if not self.shared or not self.shares(kind):
            self._write_locally(name, data)
            return
        with self._changing(name):
            # Noted before sending, so that a later process sends it if this one ends first.
            if self._write_locally(name, data):
                self.folder.write_note(name, Note.UNSENT, self._destination(self.shared))
        unsent = self._unsent_names(self.shared)
        unsent.discard(name)
        try:
            self._send(self.shared, name, data)
        except Unavailable:
            unsent.add(name)
        else:
            self._send_unsent(self.shared)

    def seal(self, name: str, kind: str, key: str, body: bytes, ttl: float | None = None, vouch: bool = True) -> bytes:
        """The bytes of a new entry. Pass `vouch=False` to leave it unsigned, for a body made from unsigned data."""
        signing_key = self.signing_key(kind) if vouch else None
        return pack_entry(name, kind, key, body, self.ttl if ttl is None else ttl, signing_key)

    def fetch(self, entry: Entry) -> bytes | None:
        """The unchecked bytes of a copy that `entries` listed. Raises if the folder or the server fails."""
        if self.shared and entry.shared:
            return self.shared.read(entry.name)
        return self.folder.peek(entry.name)

    def place(self, name: str, kind: str, data: bytes, local_only: bool) -> None:
        """Store an entry's bytes unchanged, signature included. Raises if the folder or the server fails."""
        if len(data) <= self.folder.max_bytes:
            self.folder.write(name, data)
        else:
            self.folder.delete(name)
        for note in Note:
            self.folder.write_note(name, note, None)
        if self.shared and self.shares(kind) and not local_only:
            self.shared.write(name, data)
            self._note_outcome(name, data, on_server=True)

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

    def warn_once(self, message: str, topic: str = "") -> None:
        """Log a warning, unless one with the same `topic` was logged. The default topic is the message."""
        topic = topic or message
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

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

    def _read_locally(self, name: str) -> bytes | None:
        try:
            return self.folder.read(name)
        except OSError as error:
            self.warn_once(f"cannot read from the cache folder: {error}", f"read {error.errno}")
            return None

    def _write_locally(self, name: str, data: bytes) -> bool:
        """Returns whether the entry was written."""
        try:
            if len(data) <= self.folder.max_bytes:
                self.folder.write(name, data)
                return True
            log.warning("an entry of %d bytes is over max_bytes=%d and is not kept", len(data), self.folder.max_bytes)
        except OSError as error:
            self.warn_once(f"cannot write to the cache folder: {error}", f"write {error.errno}")
        with contextlib.suppress(OSError):
            self.folder.delete(name)  # The old value must not outlive a failed overwrite.
        return False

    @contextlib.contextmanager
    def _tolerating_failed_reads(self) -> Iterator[None]:
        try:
            yield
        except Unavailable:  # SharedStore has warned of the outage.
            pass
        except Refused as error:
            self.warn_once(f"refused reads count as misses: {error}", f"fetch {error.cause}")

    def _is_outdated(self, name: str, local: bytes, head: Head | None) -> bool:
        """Whether the server has overwritten or removed the entry since the local copy was written.

        Each side is compared with the version that they last shared. Only if both have changed do the clocks decide.
        """
        ours, theirs = version_of(local), head and version_of(head.start)
        agreed = self.folder.read_note(name, Note.SYNCED)
        if ours == theirs:
            if agreed != ours:
                self._note_outcome(name, local, on_server=True)
            return False
        if ours == agreed:  # Only the server has changed.
            return True
        if head is None or theirs == agreed:  # The local entry has never reached the server.
            return False
        return listed(name, *head).created > read_header(name, local).created

    def _changing(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A short lock for updating an entry with its notes. It is not `name`'s own lock, which lasts a whole build."""
        return self.folder.lock(entry_name(name, "notes"))

    def _replace_copy(self, name: str, old: bytes | None, new: bytes | None) -> None:
        """Replace the local copy `old` by the server's `new`, unless a `put` has changed it. None means no entry."""
        with self._changing(name), contextlib.suppress(OSError):
            if self.folder.peek(name) != old:
                return
            if new is None:
                self.folder.delete(name)
            elif self._write_locally(name, new):
                self.folder.write_note(name, Note.UNSENT, None)
                self.folder.write_note(name, Note.SYNCED, version_of(new))

    def _note_outcome(self, name: str, data: bytes, on_server: bool) -> None:
        """Record that `data` needs no more sending, unless a later write has replaced it."""
        with self._changing(name), contextlib.suppress(OSError):
            if self.folder.version(name) == version_of(data):
                self.folder.write_note(name, Note.UNSENT, None)
                if on_server and read_header(name, data).kind == SAVED:
                    self.folder.write_note(name, Note.SYNCED, version_of(data))

    def _send(self, shared: SharedStore, name: str, data: bytes) -> None:
        """Raises Unavailable. An entry that the server refuses is not sent again."""
        try:
            shared.write(name, self._merged_with_servers_manifest(shared, name, data))
        except Refused as error:
            self.warn_once(f"refused entries stay in the local folder: {error}", f"send {error.cause}")
            self._note_outcome(name, data, on_server=False)
        else:
            self._note_outcome(name, data, on_server=True)

    def _merged_with_servers_manifest(self, shared: SharedStore, name: str, data: bytes) -> bytes:
        """The server's manifest may list results that this machine has never seen. Other entries are unchanged."""
        entry = read_header(name, data)
        ours = self._verify(name, entry.kind, data) if is_manifest(entry.kind) else None
        theirs = ours and self._verify(name, entry.kind, shared.read(name))
        if not ours or not theirs:
            return data
        body = merge_indexes(ours.body, theirs.body)
        return self.seal(name, entry.kind, entry.key, body, vouch=ours.authentic and theirs.authentic)

    def _destination(self, shared: SharedStore) -> bytes:
        """Identifies the server in an UNSENT note, since caches with different servers may share a folder."""
        return entry_name(shared.identity, "signed" if self._secret else "unsigned").encode()

    def _unsent_names(self, shared: SharedStore) -> set[str]:
        if self._unsent is None:
            destination, names = self._destination(shared), []
            with contextlib.suppress(OSError):
                names = self.folder.names_with(Note.UNSENT)
            self._unsent = {name for name in names if self.folder.read_note(name, Note.UNSENT) == destination}
        return self._unsent

    def _send_unsent(self, shared: SharedStore) -> None:
        """Send what this or an earlier process wrote while the server was away. Each process tries an entry once."""
        unsent = self._unsent_names(shared)
        while unsent and shared.takes_writes:
            try:
                name = unsent.pop()
            except KeyError:  # Another thread took the last.
                return
            try:
                head = shared.head(name)
            except Unavailable:
                unsent.add(name)
                return
            except Refused:
                continue
            with contextlib.suppress(OSError, DamagedEntry, Unavailable):
                self._send_late(shared, name, head)

    def _send_late(self, shared: SharedStore, name: str, head: Head | None) -> None:
        """Send one unsent entry, unless the server has it or a newer value by now."""
        data = self.folder.peek(name)
        if data is None or self.folder.read_note(name, Note.UNSENT) is None:  # Another process has sent it.
            return
        kind = unpack_entry(name, data)[0].kind
        if not self.shares(kind) or (self._secret and not self.is_authentic(kind, data)):
            return
        if head and version_of(head.start) == version_of(data):  # The first try arrived after all.
            self._note_outcome(name, data, on_server=True)
        elif not is_manifest(kind) and self._is_outdated(name, data, head):
            self._replace_copy(name, data, None)
        else:
            self._send(shared, name, data)
