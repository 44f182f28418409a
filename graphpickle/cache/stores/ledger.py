"""A large folder's size and order of eviction, kept in a file so that a write need not look at every entry.

A survey of the folder fills the ledger. Each write then adds to its total and to the end of its queue, and eviction
takes from the front. The ledger is only a hint: each record is checked against its file before that is removed, and a
new survey, after a number of writes in proportion to the folder, finds what others have added or removed without it.
"""

import dataclasses
import io
import struct
from typing import BinaryIO, NamedTuple

ANY_USER = -1

_MAGIC = b"GPLEDGR1"
_HEADER = struct.Struct("<8sqqqq")  # magic, then the fields of Ledger
_RECORD = struct.Struct("<32sd")  # name, modification time
_ENTRIES_SURVEYED_PER_WRITE = 8


class Use(NamedTuple):
    """An entry's latest use, as its file's modification time."""

    name: str
    modified: float


@dataclasses.dataclass
class Ledger:
    file: BinaryIO
    total: int
    writes_until_survey: int
    user: int = ANY_USER
    """The one user whom the queue serves, once it has dropped entries that this user could not remove."""
    front: int = _HEADER.size
    """The offset of the queue's first record."""

    @classmethod
    def read(cls, file: BinaryIO) -> "Ledger | None":
        """None if the file is no whole ledger."""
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
        cls(file, total, entries // _ENTRIES_SURVEYED_PER_WRITE, user).save()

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
        self.file.write(_HEADER.pack(_MAGIC, self.total, self.writes_until_survey, self.user, self.front))


def _pack(use: Use) -> bytes:
    return _RECORD.pack(bytes.fromhex(use.name), use.modified)
