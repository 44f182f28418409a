"""Entries in Redis and in object storage."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any, Protocol

from graphpickle.cache.entry import HEAD_BYTES

REDIS_SCHEMES = ("redis", "rediss", "unix")


class Server(Protocol):
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes, expires: float | None) -> None: ...

    def delete(self, name: str) -> None: ...

    def names(self) -> list[str]: ...

    def head(self, name: str) -> tuple[bytes, int] | None:
        """An entry's first bytes and its size."""


class RedisServer:
    PREFIX = "graphpickle:"

    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        # One retry replaces a pooled connection that the server has closed.
        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
        settings = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": retry, **options}
        self._client: Any = redis.Redis.from_url(url, **settings)

    def read(self, name: str) -> bytes | None:
        return self._client.get(self.PREFIX + name)

    def write(self, name: str, data: bytes, expires: float | None) -> None:
        milliseconds = None if expires is None else max(1, math.ceil((expires - time.time()) * 1000))
        self._client.set(self.PREFIX + name, data, px=milliseconds)

    def delete(self, name: str) -> None:
        self._client.delete(self.PREFIX + name)

    def names(self) -> list[str]:
        keys = self._client.scan_iter(match=self.PREFIX + "[0-9a-f]" * 64, count=1000)
        return sorted({key.decode().removeprefix(self.PREFIX) for key in keys})

    def head(self, name: str) -> tuple[bytes, int] | None:
        key = self.PREFIX + name
        head, size = self._client.pipeline().getrange(key, 0, HEAD_BYTES - 1).strlen(key).execute()
        return (head, size) if size else None


class ObjectServer:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        fsspec.get_filesystem_class(url.partition("://")[0])
        self._url = url
        self._options = {"use_listings_cache": False, "skip_instance_cache": True, **options}
        self._opened: tuple[Any, str] | None = None

    def read(self, name: str) -> bytes | None:
        files, path = self._locate(name)
        try:
            return files.cat_file(path)
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, expires: float | None) -> None:
        files, path = self._locate(name)
        files.pipe_file(path, data)

    def delete(self, name: str) -> None:
        files, path = self._locate(name)
        try:
            files.rm_file(path)
        except FileNotFoundError:
            return

    def names(self) -> list[str]:
        files, root = self._open()
        try:
            paths = files.ls(root, detail=False)
        except FileNotFoundError:
            return []
        return [found[1] for path in paths if (found := re.search(r"/([0-9a-f]{64})\.entry$", path))]

    def head(self, name: str) -> tuple[bytes, int] | None:
        files, path = self._locate(name)
        try:
            size = files.size(path)
            return (files.cat_file(path, start=0, end=min(size, HEAD_BYTES)) if size else b""), size
        except FileNotFoundError:
            return None

    def _locate(self, name: str) -> tuple[Any, str]:
        files, root = self._open()
        return files, f"{root.rstrip('/')}/{name}.entry"

    def _open(self) -> tuple[Any, str]:
        # Some file systems connect as they open, which has to happen under the caller's deadline.
        if self._opened is None:
            import fsspec

            self._opened = fsspec.url_to_fs(self._url, **self._options)
        return self._opened
