"""Entries as objects in S3, or in any other file system that fsspec has."""

import contextlib
import errno
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import fsspec

from graphpickle._format.redaction import hide_secrets_in_logs
from graphpickle.cache.entry import HEAD_BYTES
from graphpickle.cache.stores.servers.base import Head, Server

_ONE_REQUEST_BYTES = 16 << 20
"""s3fs asks for an object's size before it reads the whole, but not before it reads a range. Most entries fit."""

Result = TypeVar("Result")


class ObjectServer(Server):
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        fsspec.get_filesystem_class(url.partition("://")[0])
        hide_secrets_in_logs("fsspec", "s3fs")
        self._url = url
        self._options = {"use_listings_cache": False, "skip_instance_cache": True, **options}
        self._opened: tuple[fsspec.AbstractFileSystem, str] | None = None

    def read(self, name: str) -> bytes | None:
        files, path = self._locate(name)

        def fetch() -> bytes:
            try:
                start = files.cat_file(path, start=0, end=_ONE_REQUEST_BYTES)
            except OSError as error:
                if error.errno != errno.EINVAL:  # An empty object has no valid range.
                    raise
                return files.cat_file(path)
            return files.cat_file(path) if len(start) == _ONE_REQUEST_BYTES else start

        return _unless_missing(files, path, fetch)

    def write(self, name: str, data: bytes, expires: float | None) -> None:
        files, path = self._locate(name)
        files.pipe_file(path, data)

    def delete(self, name: str) -> None:
        files, path = self._locate(name)
        with contextlib.suppress(FileNotFoundError):
            files.rm_file(path)

    def names(self) -> list[str]:
        files, root = self._open()
        try:
            paths = files.ls(root, detail=False)
        except FileNotFoundError:
            return []
        return [found[1] for path in paths if (found := re.search(r"/([0-9a-f]{64})\.entry$", path))]

    def head(self, name: str) -> Head | None:
        files, path = self._locate(name)

        def fetch() -> Head:
            size = files.size(path)
            return Head(files.cat_file(path, start=0, end=min(size, HEAD_BYTES)) if size else b"", size)

        return _unless_missing(files, path, fetch)

    def _locate(self, name: str) -> tuple[fsspec.AbstractFileSystem, str]:
        files, root = self._open()
        return files, f"{root.rstrip('/')}/{name}.entry"

    def _open(self) -> tuple[fsspec.AbstractFileSystem, str]:
        # Some file systems connect as they open, which has to happen under the caller's deadline.
        if self._opened is None:
            self._opened = fsspec.core.url_to_fs(self._url, **self._options)
        return self._opened


def _unless_missing(files: fsspec.AbstractFileSystem, path: str, fetch: Callable[[], Result]) -> Result | None:
    try:
        return fetch()
    except FileNotFoundError:
        return None
    except PermissionError:
        return None if _is_missing(files, path) else fetch()


def _is_missing(files: fsspec.AbstractFileSystem, path: str) -> bool:
    """Whether a 403 means a missing key. S3 answers "AccessDenied" for one if the role may not list the bucket.

    Bad credentials have other error codes. The code is in the response's body, so this sends a GET and not a HEAD.
    """
    try:
        files.cat_file(path, start=0, end=1)
    except FileNotFoundError:
        return True
    except PermissionError as error:
        answer = getattr(error.__cause__, "response", None)
        if isinstance(answer, dict) and answer.get("Error", {}).get("Code") == "AccessDenied":
            return True
        raise
    return False
