"""Entries as files in a folder that many processes share.

A file's modification time records its last use. After a write, the least recently used entries are evicted until the
rest fit. A small folder is scanned for that at each write, and a large one keeps a ledger (see ledger.py). Files that
the cache did not name are never touched.
"""

import contextlib
import dataclasses
import enum
import errno
import io
import os
import re
import secrets
import stat
import time
from pathlib import Path

from graphpickle._format.files import atomic_write
from graphpickle.cache.entry import HEAD_BYTES, Entry, listed, version_of
from graphpickle.cache.stores.ledger import ANY_USER, Ledger, Use
from graphpickle.cache.stores.locks import locked, open_for_all
from graphpickle.errors import CacheError

ABANDONED_AFTER_SECONDS = 600
BRIEF_PATIENCE_SECONDS = 30.0
"""How long to wait for a lock that is held only to update a file."""
MOST_ENTRIES_WITHOUT_LEDGER = 128

_LEDGER_PATIENCE_SECONDS = 5.0
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_TEMPORARY = re.compile(r"\.gpk-[0-9a-f]+\.tmp")  # as atomic_write names them
_LOCK = re.compile(r"[0-9a-f]{64}\.lock")
_KEY_BYTES = 32


class Note(enum.Enum):
    """A small file beside an entry that records whether the server has it. The value is the file's suffix."""

    UNSENT = ".unsent"
    """The entry has yet to be sent. The note identifies the server."""
    SYNCED = ".synced"
    """The note holds the entry's version from when the folder and the server last agreed."""


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Folder:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path.absolute()
        self.max_bytes = max_bytes
        self._ledger_file = self.path / "entries.ledger"
        self._is_new = not os.path.lexists(self.path)
        try:
            self._create()
        except (OSError, ValueError) as error:
            if is_full(error):  # Each write tries again, and warns.
                return
            raise CacheError(
                f"cannot use {str(path)!r} as a cache folder: {getattr(error, 'strerror', error)}",
                remedy="Pass another folder, or set GRAPHPICKLE_CACHE.",
            ) from error

    def read(self, name: str) -> bytes | None:
        data = self.peek(name)
        if data is not None:
            self._mark_used(name)
        return data

    def peek(self, name: str) -> bytes | None:
        """Read an entry without counting that as a use."""
        try:
            return self._file(name).read_bytes()
        except FileNotFoundError:
            return None

    def version(self, name: str) -> bytes:
        """Raises OSError if there is no such entry."""
        with self._file(name).open("rb") as file:
            return version_of(file.read(HEAD_BYTES))

    def write(self, name: str, data: bytes) -> None:
        """Replace an entry atomically, and evict others to make room. The new entry is never evicted."""
        self._create()
        replaced = self._status(name)
        with atomic_write(self._file(name)) as file:
            file.write(data)
        self._mark_used(name)
        with self.lock("ledger", _LEDGER_PATIENCE_SECONDS):
            if not self._make_room_by_ledger(name, len(data) - (replaced.st_size if replaced else 0)):
                self._make_room_by_scan(self.max_bytes, keep=name)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._remove(name)
            self._drop_ledger()

    def read_note(self, name: str, note: Note) -> bytes | None:
        try:
            return self._file(name, note.value).read_bytes()
        except OSError:
            return None

    def write_note(self, name: str, note: Note, content: bytes | None) -> None:
        """None removes the note. A failure is ignored: an entry without notes is kept, and is not sent."""
        with contextlib.suppress(OSError):
            self._file(name, note.value).unlink(missing_ok=True)
            if content is not None:
                with self._file(name, note.value).open("xb") as file:
                    file.write(content)

    def names_with(self, note: Note) -> list[str]:
        return [path.stem for path in self.path.glob("[0-9a-f]" * 64 + note.value)]

    def open_to_readers(self, name: str) -> None:
        """Make a folder that this object created as readable as the entry `name`, whose mode came from the umask."""
        if self._is_new and (status := self._status(name)):
            readers = status.st_mode & (stat.S_IRGRP | stat.S_IROTH)
            self.path.chmod(stat.S_IMODE(self.path.stat().st_mode) | readers | readers >> 2)

    def entries(self) -> list[Entry]:
        """Most recently used first."""
        found = []
        for name, status in reversed(self._scan()):
            with contextlib.suppress(FileNotFoundError, PermissionError), self._file(name).open("rb") as file:
                entry = listed(name, file.read(HEAD_BYTES), os.fstat(file.fileno()).st_size)
                found.append(dataclasses.replace(entry, last_used=status.st_mtime))
        return found

    def evict(self, max_bytes: int) -> list[str]:
        """Remove the least recently used entries until the rest fit. Returns their names."""
        with self.lock("ledger"):
            removed, refusal = self._make_room_by_scan(max_bytes, keep=None)
        if refusal:
            raise refusal
        return removed

    def remove_leftovers(self, older_than: float) -> None:
        """Remove the temporary files and lock files of writers that were killed."""
        self._remove_leftovers(self._files(), older_than)

    def lock(self, name: str, patience: float = BRIEF_PATIENCE_SECONDS) -> contextlib.AbstractContextManager[None]:
        """Hold a lock across threads and processes. After `patience` seconds of waiting, go on without it."""
        with contextlib.suppress(OSError):
            self._create()
        return locked(self.path / f"{name}.lock", patience)

    def owner_key(self) -> bytes | None:
        """A random key that only the owner of a private folder can read. None if the folder is not private.

        Signing with it tells the owner's entries from those that were copied in or fetched from a shared store.
        Raises OSError if the key cannot be read or written.
        """
        if not hasattr(os, "geteuid"):  # On Windows, a folder's mode does not say who can write to it.
            return None
        path = self.path / "owner.key"
        self._create()
        folder = self.path.stat()
        if folder.st_uid != os.geteuid() or folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return None
        return _read_key(path, folder) or self._new_key(path, folder)

    def _new_key(self, path: Path, folder: os.stat_result) -> bytes | None:
        with self.lock("owner"):
            if not _read_key(path, folder):
                path.unlink(missing_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(secrets.token_bytes(_KEY_BYTES))
            return _read_key(path, folder)

    def _make_room_by_ledger(self, written: str, growth: int) -> bool:
        """Evict in the ledger's order. Returns False if the ledger is missing, old or wrong, and a scan is needed."""
        with contextlib.suppress(OSError), io.FileIO(self._ledger_file, "r+") as file:
            ledger, new = Ledger.read(file), self._file(written).stat()
            if ledger is None or ledger.writes_until_scan <= 0 or ledger.user not in (ANY_USER, new.st_uid):
                return False
            ledger.writes_until_scan -= 1
            ledger.total += growth
            while ledger.total > self.max_bytes and (oldest := ledger.pop_oldest()):
                if (status := self._status(oldest.name)) is None:
                    return False
                if oldest.name == written:
                    continue
                if status.st_mtime != oldest.modified:  # It has been used since.
                    ledger.append(Use(oldest.name, status.st_mtime))
                    continue
                try:
                    self._remove(oldest.name)
                    ledger.total -= status.st_size
                except PermissionError:
                    ledger.user = new.st_uid
            ledger.append(Use(written, new.st_mtime))
            ledger.save()
            return True
        return False

    def _make_room_by_scan(self, max_bytes: int, keep: str | None) -> tuple[list[str], OSError | None]:
        """Evict, and start a new ledger. Returns the removed names, and the error if an entry could not be removed."""
        scan = self._scan(tidy=True)
        total = sum(status.st_size for _, status in scan)
        removed, evictable, refusal = [], [], None
        for name, status in scan:
            if total <= max_bytes or name == keep:
                evictable.append(Use(name, status.st_mtime))
                continue
            try:
                self._remove(name, missing_ok=True)
            except OSError as error:
                refusal = error
                continue
            total -= status.st_size
            removed.append(name)
        count, new = len(scan) - len(removed), self._status(keep) if keep else None
        self._drop_ledger()
        if count > MOST_ENTRIES_WITHOUT_LEDGER and new and not self._ledger_file.is_symlink():
            # In a sticky folder, another user's ledger cannot be removed, so it is overwritten.
            with contextlib.suppress(OSError), open_for_all(self._ledger_file) as file:
                Ledger.start(file, total, count, new.st_uid if refusal else ANY_USER, evictable)
        return removed, refusal

    def _drop_ledger(self) -> None:
        with contextlib.suppress(OSError):
            self._ledger_file.unlink()

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _remove(self, name: str, missing_ok: bool = False) -> None:
        self._file(name).unlink(missing_ok=missing_ok)
        for note in Note:
            self.write_note(name, note, None)

    def _file(self, name: str, suffix: str = ".entry") -> Path:
        return self.path / f"{name}{suffix}"

    def _files(self) -> list[os.DirEntry[str]]:
        try:
            return [file for file in os.scandir(self.path) if file.is_file()]
        except FileNotFoundError:
            return []

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return self._file(name).stat()
        except FileNotFoundError:
            return None

    def _scan(self, tidy: bool = False) -> list[tuple[str, os.stat_result]]:
        """Every entry, the least recently used first."""
        files, found = self._files(), []
        if tidy:
            self._remove_leftovers(files, ABANDONED_AFTER_SECONDS)
        for file in files:
            if _ENTRY.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((file.name.removesuffix(".entry"), file.stat()))
        now = time.time_ns()
        return sorted(found, key=lambda item: _recency(item[1], now))

    def _remove_leftovers(self, files: list[os.DirEntry[str]], older_than: float) -> None:
        for file in files:
            is_lock = _LOCK.fullmatch(file.name)
            if not is_lock and not _TEMPORARY.fullmatch(file.name):
                continue
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if time.time() - file.stat().st_mtime < older_than:
                    continue
                if is_lock:
                    with locked(Path(file), patience=0):  # Releasing a lock removes its file.
                        pass
                else:
                    os.unlink(file)

    def _mark_used(self, name: str) -> None:
        # The file system's own clock ticks too coarsely to order uses that follow each other closely.
        now = time.time_ns()
        with contextlib.suppress(OSError):
            try:
                os.utime(self._file(name), ns=(now, now))
            except PermissionError:  # Only a file's owner may set an explicit time.
                os.utime(self._file(name))


def _recency(status: os.stat_result, now: int) -> tuple[int, int]:
    """The sort key for eviction. A wrong clock must not keep an entry in the cache for ever.

    If the modification time is in the future, the file system's change time is used. If that is in the future
    too, the entry counts as the oldest.
    """
    for noted in (status.st_mtime_ns, status.st_ctime_ns):
        if noted <= now:
            return noted, status.st_mtime_ns
    return 0, status.st_mtime_ns


def _read_key(path: Path, folder: os.stat_result) -> bytes | None:
    """None if the key is missing, cut short or another user's, or if other users can read it."""
    try:
        status, key = path.lstat(), path.read_bytes()
    except FileNotFoundError:
        return None
    exposed = status.st_mode & 0o077 and folder.st_mode & 0o077
    return key if status.st_uid == os.geteuid() and not exposed and len(key) == _KEY_BYTES else None
