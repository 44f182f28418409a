"""Locks on files, for the threads and processes that share a folder.

A lock lasts as long as its file is open. So it is released when its process dies, or when Python collects a file that
an interrupt left open. A forked child closes the lock files that it inherits. Locks only save work: if the file system
has none, or the holder takes too long, the caller goes on without the lock.
"""

import contextlib
import functools
import io
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import filelock

_FIRST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.05

_open_locks: weakref.WeakValueDictionary[tuple[int, Path], io.FileIO] = weakref.WeakValueDictionary()
"""The open lock files, by thread and path."""


@contextlib.contextmanager
def locked(path: Path, patience: float) -> Iterator[None]:
    """Hold the lock of `path`, or go on without it after `patience` seconds. It is reentrant within a thread."""
    outer = _open_locks.get((threading.get_ident(), path))
    file = None if outer and not outer.closed else _acquire(path, time.monotonic() + patience)
    if file is None:
        yield
        return
    with file:
        try:
            yield
        finally:
            if not file.closed:  # A forked child has closed it, and must leave the parent's lock alone.
                with contextlib.suppress(OSError):
                    path.unlink()
                with contextlib.suppress(OSError):
                    filelock.unlock_descriptor(file.fileno())


def open_for_all(path: Path) -> io.FileIO:
    """Open a file to read and write it. A new file gets its folder's read and write permissions."""
    try:
        file = io.FileIO(path, "x+")
    except FileExistsError:
        return io.FileIO(path, "r+")
    if os.chmod in os.supports_fd:
        with contextlib.suppress(OSError):
            os.chmod(file.fileno(), path.parent.stat().st_mode & 0o666)
    return file


def _acquire(path: Path, deadline: float) -> io.FileIO | None:
    _close_in_forked_children()
    pause = _FIRST_POLL_SECONDS
    while True:
        try:
            if file := _try_to_acquire(path):
                return file
        except FileNotFoundError:  # The holder has just removed the file, so try again, unless the folder is gone.
            if not path.parent.is_dir() or path.is_symlink():
                return None
        except OSError:
            return None
        if time.monotonic() >= deadline:
            return None
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)


def _try_to_acquire(path: Path) -> io.FileIO | None:
    file = _open_locks[threading.get_ident(), path] = open_for_all(path)
    try:
        # Releasing a lock removes its file, so check that the file that was locked is still the one at `path`.
        is_locked = filelock.lock_descriptor(file.fileno(), blocking=False)
        if is_locked and os.path.samestat(os.fstat(file.fileno()), path.stat()):
            return file
    except BaseException:
        file.close()
        raise
    file.close()
    return None


@functools.cache
def _close_in_forked_children() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_close_all)


def _close_all() -> None:
    for file in list(_open_locks.values()):
        file.close()
