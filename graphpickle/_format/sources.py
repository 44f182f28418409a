"""Random access to a payload's bytes, in memory or in a file."""

import contextlib
import inspect
import io
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

from graphpickle._format.files import clean_path, file_errors, require_binary_file
from graphpickle._format.urls import RemoteFile, as_url
from graphpickle.errors import DamagedPayloadError, UsageError

_READ_BYTES = 1 << 20
_DECOMPRESSING = ("gzip", "bz2", "lzma", "zipfile", "compression")  # the modules of such files
_SYSTEM_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom)


class Source:
    """A payload in memory."""

    is_remote = False

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        self._view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        self.size = len(self._view)

    def read(self, offset: int, length: int) -> memoryview:
        return self._view[offset : offset + length]

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.read(offset, len(out))

    def will_read(self, offset: int, length: int) -> None:
        """A hint that all of this range is about to be read, in pieces."""

    def map(self) -> memoryview | None:
        """A private, writable mapping of the whole payload, if it lies in a file that can be mapped."""
        return None


class StreamSource(Source):
    """A payload from the current position of a seekable file to its end."""

    def __init__(self, file: BinaryIO, name: object, start: int, end: int) -> None:
        self._file, self._name, self._start = file, name, start
        self._lock = threading.Lock()
        self._read_into = getattr(file, "readinto", None) if _readinto_is_as_read(type(file)) else None
        self.size = max(0, end - start)

    def read(self, offset: int, length: int) -> memoryview:
        out = memoryview(bytearray(max(0, min(length, self.size - offset))))
        self.read_into(offset, out)
        return out

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            with file_errors("read", self._name):
                count = self._read_some(self._start + offset, out)
            if not count:
                raise DamagedPayloadError("the file shrank while it was being read")
            offset, out = offset + count, out[count:]

    def _read_some(self, position: int, out: memoryview) -> int:
        with self._lock:
            self._file.seek(position)
            if self._read_into is not None:
                return self._read_into(out)
            data = self._file.read(len(out))
        out[: len(data)] = data
        return len(data)


class FileSource(StreamSource):
    """A payload in a file of the operating system."""

    def _read_some(self, position: int, out: memoryview) -> int:
        # No portable call lets threads read one file at once, and a forked child shares the file's position.
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out], position)
        return super()._read_some(position, out)

    def map(self) -> memoryview | None:
        if self._start % 64:  # tensors would not be aligned
            return None
        with file_errors("map", self._name):
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))[self._start :]


class RemoteSource(StreamSource):
    """A payload behind a URL, where each read has its price."""

    is_remote = True
    _file: RemoteFile  # type: ignore[assignment]

    def _read_some(self, position: int, out: memoryview) -> int:
        return self._file.read_at(position, out)

    def will_read(self, offset: int, length: int) -> None:
        self._file.will_read(self._start + offset, length)


def memory_source(data: bytes | bytearray | memoryview) -> Source:
    try:
        return Source(data)
    except TypeError:
        raise UsageError(
            f"a payload is bytes or a buffer, not {type(data).__name__}", remedy="For a path or a file, use load()."
        ) from None


@contextlib.contextmanager
def file_source(file: str | os.PathLike | BinaryIO) -> Iterator[Source]:
    """The payload at a path or a URL, or in an open binary file."""
    if url := as_url(file):
        with RemoteFile(url) as remote:
            yield _stream_source(remote, remote.name)  # type: ignore[arg-type]
        return
    if isinstance(file, str | os.PathLike):
        path = clean_path(file)
        with file_errors("read", path):
            opened = open(path, "rb", buffering=0)  # noqa: SIM115  (the caller's own errors are not the file's)
        with opened:
            yield _stream_source(opened, path)
        return
    require_binary_file(file, "read", "For a payload in memory, use loads().")
    yield _stream_source(file, getattr(file, "name", "the file"))


@contextlib.contextmanager
def any_source(data_or_file: bytes | bytearray | memoryview | str | os.PathLike | BinaryIO) -> Iterator[Source]:
    if isinstance(data_or_file, bytes | bytearray | memoryview):
        yield Source(data_or_file)
    else:
        with file_source(data_or_file) as source:
            yield source


def _stream_source(file: BinaryIO, name: object) -> Source:
    if isinstance(file, RemoteFile):
        return RemoteSource(file, name, file.tell(), file.size)
    with file_errors("read", name):
        if _reads_its_descriptor(file) and file.seekable():
            return FileSource(file, name, file.tell(), file.seek(0, os.SEEK_END))
        if (bounds := _bounds(file)) is not None:
            return StreamSource(file, name, *bounds)
        return Source(_read_to_end(file))


def _reads_its_descriptor(file: BinaryIO) -> bool:
    """A wrapper or a subclass may also have a fileno() and a `raw`, and yet return other bytes."""
    # NamedTemporaryFile hands out the methods of its file in wrappers that change nothing.
    owner = getattr(file, "file", file) if type(file).__module__ == "tempfile" else file
    return type(getattr(owner, "raw", owner)) is io.FileIO and type(owner) in _SYSTEM_FILES


def _readinto_is_as_read(cls: type) -> bool:
    """Not if it is RawIOBase's stub, or if a subclass has changed only read()."""
    nearest = next((base for base in cls.__mro__ if vars(base).keys() & {"read", "readinto"}), cls)
    return "readinto" in vars(nearest) and getattr(cls, "readinto", None) is not io.RawIOBase.readinto


def _bounds(file: BinaryIO) -> tuple[int, int] | None:
    """The position and the end of a file that can seek. One that decompresses says it can, even on a pipe."""
    if type(file).__module__.partition(".")[0] in _DECOMPRESSING or not isinstance(file, io.IOBase):
        return None
    try:
        if not file.seekable():
            return None
        start = file.tell()
        file.seek(0, os.SEEK_END)
        return start, file.tell()
    except (io.UnsupportedOperation, AttributeError, ValueError):
        return None


def _read_to_end(file: BinaryIO) -> bytearray:
    """read() may return less than it could, and may insist on a size or take none."""
    data = bytearray()
    takes_size = _takes_an_argument(file.read)
    while part := file.read(_READ_BYTES) if takes_size else file.read():
        if isinstance(part, str):
            raise UsageError("the file is open in text mode", remedy="Open it in mode 'rb'.")
        data += part
        if not takes_size:
            break
    if part is None:
        raise UsageError("the file is non-blocking, and has no data yet", remedy="Make it block, or use loads().")
    return data


def _takes_an_argument(read: Callable[..., object]) -> bool:
    is_python = inspect.ismethod(read) or inspect.isfunction(read)
    return not is_python or bool(inspect.signature(read, follow_wrapped=False).parameters)
