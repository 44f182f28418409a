"""A large folder's size and order of eviction, kept in a file so that a write need not look at every entry.

The ledger holds the total size and a queue of entries, least recently used first. A scan of the folder fills it, each
write appends to it, and eviction pops from its front. It is only a hint: a record is checked against the entry's file
before that is removed. The folder is scanned again after N/8 writes, for N entries, to find changes made by hand.
"""

import dataclasses
import io
import struct
from typing import BinaryIO, NamedTuple

ANY_USER = -1

_MAGIC = b"GPLEDGR1"
_HEADER = struct.Struct("<8sqqqq")  # magic, then the fields of Ledger
_RECORD = struct.Struct("<32sd")  # name, modification time
_ENTRIES_SCANNED_PER_WRITE = 8


class Use(NamedTuple):
    """An entry's latest use, as its file's modification time."""

    name: str
    modified: float


@dataclasses.dataclass
class Ledger:
    file: BinaryIO
    total: int
    writes_until_scan: int
    user: int = ANY_USER
    """Set once the queue omits entries that this user may not remove. Any other user must then scan the folder."""
    front: int = _HEADER.size
    """The offset of the queue's first record."""

    @classmethod
    def read(cls, file: BinaryIO) -> "Ledger | None":
        """None if the file is damaged or cut short."""
        header, size = file.read(_HEADER.size), file.seek(0, io.SEEK_END)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            return None
        ledger = cls(file, *_HEADER.unpack(header)[1:])
        record_starts = range(_HEADER.size, size + 1, _RECORD.size)
        return ledger if ledger.front in record_starts and size in record_starts and ledger.total >= 0 else None

    @classmethod
    def start(cls, file: BinaryIO, total: int, entries: int, user: int, oldest_first: list[Use]) -> None:
        file.truncate(0)
        file.write(b"".join([bytes(_HEADER.size), *map(_pack, oldest_first)]))
        cls(file, total, entries // _ENTRIES_SCANNED_PER_WRITE, user).save()

    def pop_oldest(self) -> Use | None:
        self.file.seek(self.front)
        record = self.file.read(_RECORD.size)
        if len(record) < _RECORD.size:
            return None
        self.front += _RECORD.size
        name, modified = _RECORD.unpack(record)
        return Use(name.hex(), modified)

    def append(self, use: Use) -> None:
        self.file.seek(0, io.SEEK_END)
        self.file.write(_pack(use))

    def save(self) -> None:
        self.file.seek(0)
        self.file.write(_HEADER.pack(_MAGIC, self.total, self.writes_until_scan, self.user, self.front))


def _pack(use: Use) -> bytes:
    return _RECORD.pack(bytes.fromhex(use.name), use.modified)
