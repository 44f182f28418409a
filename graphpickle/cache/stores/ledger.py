"""A large folder's size and order of eviction, kept in a file so that a write need not look at every entry.

A survey of the folder fills the ledger. Each write then adds to its total and to the end of its queue, and eviction
takes from the front. The ledger is only a hint: each record is checked against its file before that is removed, and a
new survey, after a number of writes in proportion to the folder, finds what others have added or removed without it.
"""

import io
import struct
from typing import BinaryIO, NamedTuple

_MAGIC = b"GPLEDGR1"
_HEADER = struct.Struct("<8sqqq")  # magic, total bytes, writes until the next survey, offset of the queue's front
_RECORD = struct.Struct("<32sd")  # name, modification time
_ENTRIES_SURVEYED_PER_WRITE = 8


class Use(NamedTuple):
    """An entry's latest use, as its file's modification time."""

    name: str
    modified: float


class Ledger:
    def __init__(self, file: BinaryIO, total: int, writes_left: int, front: int) -> None:
        self.total, self.writes_left = total, writes_left
        self._file, self._front = file, front

    @classmethod
    def read(cls, file: BinaryIO) -> "Ledger | None":
        """None if the file is no whole ledger."""
        header, size = file.read(_HEADER.size), file.seek(0, io.SEEK_END)
        if len(header) < _HEADER.size:
            return None
        magic, total, writes_left, front = _HEADER.unpack(header)
        is_aligned = (size - _HEADER.size) % _RECORD.size == 0 == (size - front) % _RECORD.size
        if magic != _MAGIC or not is_aligned or not _HEADER.size <= front <= size:
            return None
        return cls(file, total, writes_left, front) if total >= 0 else None

    @classmethod
    def start(cls, file: BinaryIO, total: int, entries: int, oldest_first: list[Use]) -> "Ledger":
        file.seek(0)
        file.truncate()
        file.write(b"".join([bytes(_HEADER.size), *map(_pack, oldest_first)]))
        return cls(file, total, entries // _ENTRIES_SURVEYED_PER_WRITE, _HEADER.size)

    def pop_oldest(self) -> Use | None:
        self._file.seek(self._front)
        record = self._file.read(_RECORD.size)
        if len(record) < _RECORD.size:
            return None
        self._front += _RECORD.size
        name, modified = _RECORD.unpack(record)
        return Use(name.hex(), modified)

    def append(self, use: Use) -> None:
        self._file.seek(0, io.SEEK_END)
        self._file.write(_pack(use))

    def save(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, self.total, self.writes_left, self._front))


def _pack(use: Use) -> bytes:
    return _RECORD.pack(bytes.fromhex(use.name), use.modified)
