"""Files behind fsspec URLs. Reading fetches ranges, and writing uploads a file once it is whole."""

import contextlib
import errno
import functools
import io
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from graphpickle.errors import DamagedPayloadError, FileError, MissingFileError, UsageError

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_BLOCK_BYTES = 16 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3"}  # by scheme


def as_url(location: object) -> str | None:
    """The URL with its scheme in lower case, or None for anything else. `file://` is a path."""
    found = _URL.match(location.strip()) if isinstance(location, str) else None
    if found is None or found[0].lower() == "file://":
        return None
    return found[0].lower() + found.string[found.end() :]


def local_path(text: str) -> str:
    if not text.strip().lower().startswith("file://"):
        return text
    from urllib.request import url2pathname  # slow to import

    # As in fsspec, all that follows is the path: a "#" or a "?" does not end it, and it may be relative.
    path = text.strip()[len("file://") :].replace("#", "%23").replace("?", "%3F")
    return url2pathname(re.sub(r"^localhost(?=/)", "", path, flags=re.IGNORECASE))


def without_secrets(location: str) -> str:
    """For messages: a URL may hold a password, and its query a signature."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if as_url(location) else location


def file_system(url: str) -> tuple[Any, str]:
    """Also the path within it."""
    scheme = url.partition("://")[0].rpartition("::")[2]
    install = f"Run: pip install 'graphpickle[{_EXTRAS.get(scheme, 'urls')}]'"
    try:
        import fsspec
    except ImportError:
        raise UsageError(f"{scheme}:// needs the fsspec package", remedy=install) from None
    try:
        for protocol in url.partition("://")[0].split("::"):
            fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = install if scheme in (*_EXTRAS, "http", "https") else "Install the package that it names."
        raise UsageError(f"{scheme}:// needs a package that is missing ({error})", remedy=remedy) from None
    except ValueError:
        raise UsageError(f"{scheme}:// is not a scheme that fsspec knows", remedy="Check the URL.") from None
    with url_errors("open", url):
        files, path = fsspec.core.url_to_fs(url)
        files.invalidate_cache()  # a listing from earlier may give a size that is out of date
    return files, path


@contextlib.contextmanager
def url_errors(action: str, url: str) -> Iterator[None]:
    """Each file system raises the errors of its own client."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        name, is_missing = without_secrets(url), isinstance(error, FileNotFoundError)
        cause = error.__cause__ if is_missing and error.__cause__ is not None else error  # HTTP calls all missing
        text = re.sub(r"\w+://[^\s'\"]+", lambda found: without_secrets(found[0]), f"{type(cause).__name__}: {cause}")
        ours = (MissingFileError if is_missing else FileError)(
            f"cannot {action} {name!r}: {text:.300}",
            remedy="Check the URL, the server and your credentials.",
            path=name,
        )
        ours.errno = errno.ENOENT if is_missing else None
        raise ours from error


class RemoteFile(io.RawIOBase):
    """Fetches exactly what is read, but in a range that is known to be needed, where it fetches large blocks."""

    def __init__(self, url: str) -> None:
        self._url, self.name = url, without_secrets(url)
        self._files, self._path = file_system(url)
        self._position, self._needed = 0, range(0)
        self._whole: bytes | None = None
        self._lock = threading.Lock()
        self._block = functools.lru_cache(3)(self._fetch)
        with url_errors("read", url):
            found = self._files.info(self._path)
            if found["type"] == "directory":
                raise IsADirectoryError("it is a folder")
            if not found["size"]:  # the server does not say
                self._whole = self._files.cat_file(self._path)
        self.size: int = found["size"] if self._whole is None else len(self._whole)

    def will_read(self, offset: int, length: int) -> None:
        self._needed = range(offset, offset + length)

    def read_at(self, offset: int, out: Any) -> int:
        """Like readinto, it may fill less than all."""
        end = min(offset + len(out), self.size)
        if offset >= end:
            return 0
        if offset in self._needed:
            start = offset - (offset - self._needed.start) % _BLOCK_BYTES
            with self._lock:
                block = self._block(start, min(start + _BLOCK_BYTES, self._needed.stop))
            data = block[offset - start : end - start]
        else:
            data = self._fetch(offset, end)
        out[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, end: int) -> memoryview:
        if self._whole is None:
            with url_errors("read", self._url):
                data = self._files.cat_file(self._path, start=start, end=end)
            if len(data) == end - start:
                return memoryview(data)
            if len(data) != self.size:
                raise DamagedPayloadError("the file changed while it was being read")
            self._whole = data  # the server ignores ranges
        return memoryview(self._whole)[start:end]

    def readinto(self, out: Any) -> int:
        count = self.read_at(self._position, out)
        self._position += count
        return count

    def readall(self) -> bytes:
        out = bytearray(max(0, self.size - self._position))
        self._needed = range(0)
        return bytes(out[: self.readinto(out)])

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        vars(self).pop("_block", None)  # it refers back to this file
        super().close()


@contextlib.contextmanager
def upload(url: str) -> Iterator[BinaryIO]:
    """A local file that is sent once the block ends without an error, so that a failed save replaces nothing."""
    files, path = file_system(url)
    with tempfile.NamedTemporaryFile(prefix="graphpickle-") as file:
        yield file.file  # type: ignore[misc]
        file.flush()
        with url_errors("write", url):
            files.put_file(file.name, path)
            _drop_local_copies(files, path)


def _drop_local_copies(files: Any, path: str) -> None:
    """An upload goes past layers such as `simplecache::`, which would go on serving the file that it replaced."""
    from fsspec.implementations.cached import CachingFileSystem, SimpleCacheFileSystem

    while isinstance(files, CachingFileSystem):
        if isinstance(files, SimpleCacheFileSystem):  # It keeps no record for pop_from_cache to go by.
            files.open(path, "wb").discard()  # A write begins in the local copy, and this one is never sent.
        else:
            files.pop_from_cache(path)
        files = files.fs
