"""Hits, misses and seconds saved, added up over all the processes of one run in a small JSON file.

The file is held open and rewritten in place. So a worker can still count after it has dropped root or the disk has
filled, and the file needs no name that a killed process would leave behind.
"""

import _thread
import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

_LOWEST_DESCRIPTOR = 100
"""Above the standard streams, and the numbers that shells and socket activation assign."""
_UPDATE_BYTE, _IN_USE_BYTE = 0, 1
"""Each of the file's two locks covers one byte."""
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 500, 0.002


class Totals(NamedTuple):
    hits: int = 0
    misses: int = 0
    seconds_saved: float = 0.0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(self.hits + other.hits, self.misses + other.misses, self.seconds_saved + other.seconds_saved)

    def __str__(self) -> str:
        hits, misses, seconds = self
        return f"{hits} hit{'s' * (hits != 1)}, {misses} miss{'es' * (misses != 1)}, {max(seconds, 0):.1f} s saved"


class Address(NamedTuple):
    """How a process finds the file: by the inherited descriptor, or else by the path."""

    descriptor: int
    path: str
    device: int
    inode: int


def share(descriptor: int, path: str | None = None) -> Address:
    """Prepare an open file for the program. It starts at zero, unless another launcher, such as a rank, is using it."""
    descriptor = _moved_aside(descriptor)
    os.set_inheritable(descriptor, True)
    with _locked(descriptor):
        if _try_lock(descriptor, fcntl.LOCK_EX, _IN_USE_BYTE):
            os.ftruncate(descriptor, _write(descriptor, Totals()))
        _try_lock(descriptor, fcntl.LOCK_SH, _IN_USE_BYTE)
    status = os.fstat(descriptor)
    return Address(descriptor, path or f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino)


class Counts:
    """One process's handle on the file. No method raises, since counting must never fail the program."""

    def __init__(self, address: Address) -> None:
        self._address, self._descriptor = address, address.descriptor
        self._thread_lock, self._unwritten = _thread.allocate_lock(), Totals()
        os.register_at_fork(after_in_child=self._after_fork)
        with contextlib.suppress(OSError):
            self._open()  # Now, while the process still has the rights that it started with.

    def add(self, more: Totals) -> Totals:
        """Returns the new totals. What cannot be written now is kept for the next call."""
        with self._thread_lock:
            totals = self._unwritten = self._unwritten.plus(more)
            with contextlib.suppress(OSError), _locked(descriptor := self._open()):
                totals = _read(descriptor).plus(self._unwritten)
                if any(self._unwritten):
                    _write(descriptor, totals)
                    self._unwritten = Totals()
            return totals

    def _after_fork(self) -> None:
        """The parent writes its own counts, and one of its threads may have held the lock."""
        self._thread_lock, self._unwritten = _thread.allocate_lock(), Totals()

    def _open(self) -> int:
        """The program may have closed the descriptor, and its number may belong to another file by now."""
        if not self._is_the_file(self._descriptor):
            if not self._is_the_file(self._address.path):
                raise FileNotFoundError(self._address.path)
            self._descriptor = _moved_aside(os.open(self._address.path, os.O_RDWR))
        return self._descriptor

    def _is_the_file(self, file: int | str) -> bool:
        try:
            status = os.stat(file)
        except OSError:
            return False
        return (status.st_dev, status.st_ino) == (self._address.device, self._address.inode)


def _read(descriptor: int) -> Totals:
    try:
        return Totals(**json.loads(os.pread(descriptor, 4096, 0)))
    except (ValueError, TypeError):
        return Totals()


def _write(descriptor: int, totals: Totals) -> int:
    """The fields have fixed widths, so the file never grows, and a reader who takes no lock still gets valid JSON."""
    hits, misses, seconds = totals
    text = f'{{"hits": {hits:10d}, "misses": {misses:10d}, "seconds_saved": {seconds:16.6f}}}\n'
    return os.pwrite(descriptor, text.encode(), 0)


def _moved_aside(descriptor: int) -> int:
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
    except OSError:  # The limit on open files is lower.
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)
    return moved


@contextlib.contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """The wait is bounded, since a lost count is better than a server that waits for a stopped process."""
    for _ in range(_LOCK_TRIES):
        if _try_lock(descriptor, fcntl.LOCK_EX, _UPDATE_BYTE):
            break
        time.sleep(_LOCK_PAUSE_SECONDS)
    try:
        yield
    finally:
        _try_lock(descriptor, fcntl.LOCK_UN, _UPDATE_BYTE)


def _try_lock(descriptor: int, operation: int, byte: int) -> bool:
    """False if another process holds the lock. On a file system without locks, nobody does."""
    try:
        fcntl.lockf(descriptor, operation if operation == fcntl.LOCK_UN else operation | fcntl.LOCK_NB, 1, byte)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True
