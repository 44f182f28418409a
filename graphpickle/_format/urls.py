"""Files behind fsspec URLs. Reading fetches ranges, and writing uploads a file once it is whole."""

import contextlib
import errno
import functools
import http
import io
import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

from graphpickle._format.redaction import hide_secrets, hide_secrets_in_logs, raise_unchained, without_secrets
from graphpickle.errors import DamagedPayloadError, FileError, MissingFileError, UsageError

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]+://")
_BLOCK_BYTES = 16 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3"}  # by scheme
_HTTP = ("http", "https")
_ANSWER_SECONDS = 45  # for a request that carries no data, with the client's retries
_SILENCE_SECONDS = 25  # on one HTTP connection. fsspec tries HEAD and then GET, so it may wait twice.
_SLOWEST_UPLOAD = 10_000  # bytes a second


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
        remedy = install if scheme in (*_EXTRAS, *_HTTP) else "Install the package that it names."
        raise UsageError(f"{scheme}:// needs a package that is missing ({error})", remedy=remedy) from None
    except ValueError:
        raise UsageError(f"{scheme}:// is not a scheme that fsspec knows", remedy="Check the URL.") from None
    hide_secrets_in_logs("fsspec", "s3fs")
    with url_errors("open", url):
        files, path = fsspec.core.url_to_fs(url, **_http_timeouts(url))
        files.invalidate_cache()  # a listing from earlier may give a size that is out of date
    return files, path


def _http_schemes(url: str) -> list[str]:
    return [scheme for scheme in _HTTP if re.search(f"(^|::){scheme}://", url)]


def _http_timeouts(url: str) -> dict[str, dict[str, object]]:
    """Limits on silence, unless the user has set some. aiohttp's own is five minutes for a request of any size."""
    from fsspec.config import conf

    options: dict[str, dict[str, object]] = {}
    for scheme in _http_schemes(url):
        import aiohttp

        configured = [conf.get(name, {}) for name in _HTTP]
        if not any("timeout" in given or "timeout" in given.get("client_kwargs", ()) for given in configured):
            timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
            options[scheme] = {"timeout": timeout}
    return options


def _deadline(files: Any, extra_seconds: float = 0) -> dict[str, float]:
    """The keyword that limits the time of one call. Only the asynchronous file systems take it."""
    return {"timeout": _ANSWER_SECONDS + extra_seconds} if type(files).async_impl else {}


def _require_answer(files: Any, path: str) -> None:
    """Finds a silent server before a transfer, which may rightly take long. A refusal is an answer too."""
    try:
        files.info(path, **_deadline(files))
    except Exception as error:
        if isinstance(error, TimeoutError) or isinstance(error.__cause__, TimeoutError):
            raise


@contextlib.contextmanager
def url_errors(action: str, url: str) -> Iterator[None]:
    """Turns the errors of a file system's client into ours. Those quote the URL, so they are not chained."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        # fsspec's HTTP client calls a file missing whatever went wrong, and gives the real error as the cause.
        is_disguised = isinstance(error, FileNotFoundError) and _http_schemes(url)
        number, problem, remedy = _diagnose((error.__cause__ if is_disguised else None) or error)
        name, kind = without_secrets(url), MissingFileError if number == errno.ENOENT else FileError
        ours = kind(f"cannot {action} {name!r}: {hide_secrets(problem, [url]):.300}", remedy=remedy, path=name)
        ours.errno = number
        raise_unchained(ours)


def _diagnose(error: BaseException) -> tuple[int | None, str, str]:
    """The errno, the problem and the remedy."""
    status = getattr(error, "status", None)
    if status in list(http.HTTPStatus) and status >= http.HTTPStatus.BAD_REQUEST:
        answer = f"the server answered {status} {http.HTTPStatus(status).phrase}"
        if status == http.HTTPStatus.NOT_FOUND:
            return errno.ENOENT, answer, "Check the URL."
        if status in (http.HTTPStatus.UNAUTHORIZED, http.HTTPStatus.FORBIDDEN):
            return errno.EACCES, answer, "Check your credentials, and that a signed URL has not expired."
        is_passing = status >= http.HTTPStatus.INTERNAL_SERVER_ERROR or status == http.HTTPStatus.TOO_MANY_REQUESTS
        return None, answer, "Try again later." if is_passing else "Check the URL, and what the server allows."
    if isinstance(error, TimeoutError):
        return errno.ETIMEDOUT, "timed out, since the server stayed silent", "Check the server and the network."
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT, "no such file", "Check the URL."
    problem = f"{type(error).__name__}: {error}"
    if isinstance(error, PermissionError):
        return errno.EACCES, problem, "Check your credentials."
    if getattr(error, "errno", None) == errno.ECONNREFUSED:
        return errno.ECONNREFUSED, "the connection was refused", "Check the URL, and that the server is running."
    return None, problem, "Check the URL, the server and your credentials."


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
            found = self._files.info(self._path, **_deadline(self._files))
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


def list_folder(url: str) -> list[str]:
    """The names in it, sorted."""
    files, path = file_system(url)
    with url_errors("list", url):
        paths = files.ls(path, detail=False, **_deadline(files))
    return sorted(posixpath.basename(without_secrets(name).rstrip("/")) for name in paths)


def download(url: str, destination: str) -> None:
    files, path = file_system(url)
    with url_errors("read", url):
        _require_answer(files, path)
        files.get_file(path, destination)


@contextlib.contextmanager
def upload(url: str) -> Iterator[BinaryIO]:
    """A local file that is sent once the block ends without an error, so that a failed save replaces nothing."""
    files, path = file_system(url)
    with tempfile.NamedTemporaryFile(prefix="graphpickle-") as file:
        yield file.file  # type: ignore[misc]
        file.flush()
        with url_errors("write", url):
            _require_answer(files, path)
            # No client limits the time for which a server may stop reading.
            files.put_file(file.name, path, **_deadline(files, os.path.getsize(file.name) / _SLOWEST_UPLOAD))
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
