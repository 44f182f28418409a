"""Random access to a payload's bytes, in memory or in a file."""

import contextlib
import io
import mmap
import os
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from graphpickle._format.files import clean_path, file_errors
from graphpickle.errors import DamagedPayloadError, UsageError


class Source:
    """A payload in memory."""

    def __init__(self, data: Any) -> None:
        view = memoryview(data)
        self._view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        self.size = len(self._view)

    def read(self, offset: int, length: int) -> memoryview:
        return self._view[offset : offset + length]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.read(offset, len(out))

    def map(self) -> memoryview | None:
        """A private, writable mapping of the whole payload, if it lies in a file that can be mapped."""
        return None


class StreamSource(Source):
    """A payload from the current position of a seekable file to its end."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._start = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell() - self._start

    def read(self, offset: int, length: int) -> memoryview:
        out = memoryview(bytearray(max(0, min(length, self.size - offset))))
        self.read_into(offset, out)
        return out

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            count = self._read_some(self._start + offset, out)
            if not count:
                raise DamagedPayloadError("the file shrank while it was being read")
            offset, out = offset + count, out[count:]

    def _read_some(self, position: int, out: memoryview) -> int:
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(out)


class FileSource(StreamSource):
    """A payload in a file of the operating system, which many threads can read at once."""

    def _read_some(self, position: int, out: memoryview) -> int:
        return os.preadv(self._file.fileno(), [out], position)

    def map(self) -> memoryview | None:
        if self._start % 64:  # tensors would not be aligned
            return None
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))[self._start :]


def memory_source(data: Any) -> Source:
    try:
        return Source(data)
    except TypeError:
        raise UsageError(
            f"a payload is bytes or a buffer, not {type(data).__name__}. For a path or a file, use load()."
        ) from None


@contextlib.contextmanager
def file_source(file: Any) -> Iterator[Source]:
    """The payload at a path, or in an open binary file."""
    if isinstance(file, str | os.PathLike):
        path = clean_path(file)
        with file_errors("read", path), open(path, "rb", buffering=0) as opened:
            yield _stream_source(opened)
        return
    require_binary_file(file, "read", "For a payload in memory, use loads().")
    with file_errors("read", getattr(file, "name", "the file")):
        yield _stream_source(file)


@contextlib.contextmanager
def any_source(data_or_file: Any) -> Iterator[Source]:
    if isinstance(data_or_file, bytes | bytearray | memoryview):
        yield Source(data_or_file)
    else:
        with file_source(data_or_file) as source:
            yield source


def require_binary_file(file: Any, method: str, hint: str) -> None:
    mode = f"'{method[0]}b'"
    if not hasattr(file, method):
        raise UsageError(f"expected a path or a binary file, not {type(file).__name__}. {hint}")
    if isinstance(file, io.TextIOBase):
        raise UsageError(f"the file is open in text mode. Open it in mode {mode}.")
    if getattr(file, "closed", False):
        raise UsageError(f"the file is closed. Open it in mode {mode}.")
    if isinstance(file, io.IOBase) and not (file.readable() if method == "read" else file.writable()):
        raise UsageError(f"the file is not open to {method}. Open it in mode {mode}.")


def _stream_source(file: BinaryIO) -> Source:
    if not (isinstance(file, io.IOBase) and file.seekable() and hasattr(file, "readinto")):
        return memory_source(file.read())
    # A wrapper such as GzipFile also has a fileno(), but of other bytes.
    return FileSource(file) if type(getattr(file, "raw", file)) is io.FileIO else StreamSource(file)
