"""Entries and leases in Redis, on one node or on a cluster.

Only plain commands on single keys are used, with no transaction or script, so that they suit a cluster and any user
who may read or write. A lease is a key that expires. A second key marks the build as unfinished until it succeeds, so a
waiter that finds the lease free knows whether to load the result or to take over.
"""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError
from redis.retry import Retry

from graphpickle.cache.entry import HEAD_BYTES
from graphpickle.cache.stores.servers.base import Claim, Head, LeasingServer

_ENTRY = "graphpickle:"
_LEASE = "graphpickle:lease:"
_UNFINISHED = "graphpickle:unfinished:"

_SOCKET_SECONDS = 3600
"""This is long, since it covers the sending of a whole value. The real deadline is kept by `run_request`."""

_ALWAYS_ACCEPTED_BYTES = 1 << 20
"""Redis may refuse a larger value by hanging up, so a lost connection is then no reason to send it again."""


class RedisServer(LeasingServer):
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        self._url = url
        self._settings = {
            "socket_timeout": max(timeout, _SOCKET_SECONDS),
            "socket_connect_timeout": timeout,
            "socket_keepalive": True,
            "protocol": 2,  # redis-py 8 defaults to RESP3, whose HELLO command older servers and proxies lack.
            "retry": Retry(NoBackoff(), 0),
            **options,
        }
        self._client: redis.Redis | redis.RedisCluster = redis.Redis.from_url(url, **self._settings)

    def read(self, name: str) -> bytes | None:
        return self._call("get", _ENTRY + name)

    def write(self, name: str, data: bytes, expires: float | None) -> None:
        life = None if expires is None else _milliseconds(expires - time.time())
        call = self._call if len(data) < _ALWAYS_ACCEPTED_BYTES else self._call_once
        call("set", _ENTRY + name, data, px=life)

    def delete(self, name: str) -> None:
        self._call("delete", _ENTRY + name)

    def names(self) -> list[str]:
        # A cluster's node answers SCAN with only its own keys, and does not redirect, so ask whether this is a cluster.
        if isinstance(self._client, redis.Redis):
            with contextlib.suppress(redis.ResponseError):
                self._call("execute_command", "CLUSTER", "SLOTS")
                self._join_cluster()
        keys = self._client.scan_iter(match=_ENTRY + "[0-9a-f]" * 64, count=1000)
        return sorted({key.decode().removeprefix(_ENTRY) for key in keys})

    def head(self, name: str) -> Head | None:
        size = self._call("strlen", _ENTRY + name)
        return Head(self._call("getrange", _ENTRY + name, 0, HEAD_BYTES - 1), size) if size else None

    def claim(self, name: str, token: bytes, seconds: float, has_waited: bool) -> Claim:
        if not self._call("set", _LEASE + name, token, nx=True, px=_milliseconds(seconds)):
            return Claim.BUSY
        if has_waited and self._call("get", _UNFINISHED + name) is None:
            self._call("delete", _LEASE + name)
            return Claim.FINISHED
        self._mark_unfinished(name, seconds)
        return Claim.GRANTED

    def renew(self, name: str, token: bytes, seconds: float) -> None:
        if self._call("get", _LEASE + name) in (token, None):  # None: Redis has restarted, and lost the key.
            self._call("set", _LEASE + name, token, px=_milliseconds(seconds))
            self._mark_unfinished(name, seconds)

    def release(self, name: str, token: bytes, finished: bool) -> None:
        if self._call("get", _LEASE + name) == token:
            if finished:
                self._call("delete", _UNFINISHED + name)
            self._call("delete", _LEASE + name)

    def _mark_unfinished(self, name: str, seconds: float) -> None:
        self._call("set", _UNFINISHED + name, b"", px=_milliseconds(3 * seconds))  # to outlast a dead holder's lease

    def _call(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            return self._call_once(method, *arguments, **keywords)
        except redis.ConnectionError:  # A pooled connection may have been closed meanwhile.
            return self._call_once(method, *arguments, **keywords)

    def _call_once(self, method: str, *arguments: object, **keywords: object) -> Any:
        try:
            return getattr(self._client, method)(*arguments, **keywords)
        except AskError:  # ASK, or its subclass MOVED: the server is a node of a cluster.
            self._join_cluster()
            return getattr(self._client, method)(*arguments, **keywords)

    def _join_cluster(self) -> None:
        self._client = redis.RedisCluster.from_url(self._url, **self._settings)


def _milliseconds(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))
