"""Entries as files in a folder that many processes share."""

import contextlib
import dataclasses
import os
import re
import secrets
import stat
import time
from pathlib import Path

from graphpickle._format.files import atomic_write
from graphpickle.cache.entry import HEAD_BYTES, Entry, listed
from graphpickle.cache.stores.locks import locked
from graphpickle.errors import CacheError

ABANDONED_AFTER_SECONDS = 600
BRIEF_PATIENCE_SECONDS = 30.0
"""How long to wait for a lock that is held only to update a file."""

_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_TEMPORARY = re.compile(r"\.gpk-[0-9a-f]+\.tmp")  # as atomic_write names them
_KEY_BYTES = 32


class Folder:
    """A file's modification time is its last use. Files of other names are never touched."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path.absolute()
        self.max_bytes = max_bytes
        try:
            self._create()
        except (OSError, ValueError) as error:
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

    def write(self, name: str, data: bytes) -> None:
        self._create()
        with atomic_write(self._file(name)) as file:
            file.write(data)
        self._mark_used(name)
        self.evict(self.max_bytes)

    def delete(self, name: str) -> None:
        self._file(name).unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        """Most recently used first."""
        found = []
        for name, status in self._by_last_use():
            with contextlib.suppress(FileNotFoundError, PermissionError), self._file(name).open("rb") as file:
                entry = listed(name, file.read(HEAD_BYTES), os.fstat(file.fileno()).st_size)
                found.append(dataclasses.replace(entry, last_used=status.st_mtime))
        return found

    def evict(self, max_bytes: int) -> list[str]:
        """Remove the least recently used entries until the rest fit. Returns their names."""
        self.remove_leftovers(ABANDONED_AFTER_SECONDS)
        total, removed = 0, []
        for name, status in self._by_last_use():
            total += status.st_size
            if total > max_bytes:
                self.delete(name)
                removed.append(name)
        return removed

    def remove_leftovers(self, older_than: float) -> None:
        """Remove the temporary files of writers that were killed."""
        for file in self._files():
            if _TEMPORARY.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - file.stat().st_mtime >= older_than:
                        os.unlink(file)

    def lock(self, name: str, patience: float = BRIEF_PATIENCE_SECONDS) -> contextlib.AbstractContextManager[None]:
        """Wait for other holders, for `patience` seconds at most."""
        with contextlib.suppress(OSError):
            self._create()
        return locked(self.path / f"{name}.lock", patience)

    def owner_key(self) -> bytes | None:
        """A random key that only the owner of a private folder can read. None if the folder is not private.

        Signing with it tells the owner's entries from those that were copied in or fetched from a shared store.
        """
        path = self.path / "owner.key"
        try:
            self._create()
            folder = self.path.stat()
            if folder.st_uid != os.geteuid() or folder.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            return _read_key(path, folder) or self._new_key(path, folder)
        except OSError:
            return None

    def _new_key(self, path: Path, folder: os.stat_result) -> bytes | None:
        with self.lock("owner"):
            if not _read_key(path, folder):
                path.unlink(missing_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(secrets.token_bytes(_KEY_BYTES))
            return _read_key(path, folder)

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.entry"

    def _files(self) -> list[os.DirEntry[str]]:
        try:
            return [file for file in os.scandir(self.path) if file.is_file()]
        except FileNotFoundError:
            return []

    def _by_last_use(self) -> list[tuple[str, os.stat_result]]:
        found = []
        for file in self._files():
            if _ENTRY.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((file.name.removesuffix(".entry"), file.stat()))
        return sorted(found, key=lambda item: item[1].st_mtime_ns, reverse=True)

    def _mark_used(self, name: str) -> None:
        # The file system's own clock ticks too coarsely to order uses that follow each other closely.
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(self._file(name), ns=(now, now))


def _read_key(path: Path, folder: os.stat_result) -> bytes | None:
    try:
        status, key = path.lstat(), path.read_bytes()
    except FileNotFoundError:
        return None
    exposed = status.st_mode & 0o077 and folder.st_mode & 0o077
    return key if status.st_uid == os.geteuid() and not exposed and len(key) == _KEY_BYTES else None
