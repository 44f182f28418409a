"""The interface of a server. Its callers handle deadlines, backoff, signatures, forks and hiding passwords."""

import abc
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple


class Head(NamedTuple):
    start: bytes
    """The entry's first HEAD_BYTES, or all of a shorter one."""
    size: int


class Server(abc.ABC):
    """A key-value store whose names are 64 hex digits. Threads call it at once, and any exception is a failure."""

    @abc.abstractmethod
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        """Raise ValueError for a bad URL. Connect later: this call has no deadline."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such entry."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, expires: float | None) -> None:
        """Replace the entry whole. The server may drop it from `expires` on, in seconds since the epoch."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """An absent entry is no error."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The names of all entries. Other data on the same server is left out."""

    @abc.abstractmethod
    def head(self, name: str) -> Head | None:
        """The entry's start and size, or None if it is absent. This is also the probe for whether a server is alive."""


class Claim(enum.Enum):
    GRANTED = enum.auto()
    BUSY = enum.auto()
    FINISHED = enum.auto()
    """The holder whom the caller waited for has finished its build."""


class LeasingServer(Server):
    """A server that can also let one machine build while the rest wait. A `token` stands for one builder."""

    @abc.abstractmethod
    def claim(self, name: str, token: bytes, seconds: float, has_waited: bool) -> Claim:
        """Take the lease if it is free. A caller that `has_waited` gets FINISHED instead if the holder finished."""

    @abc.abstractmethod
    def renew(self, name: str, token: bytes, seconds: float) -> None:
        """Extend the lease, unless another builder has it by now."""

    @abc.abstractmethod
    def release(self, name: str, token: bytes, finished: bool) -> None:
        """Give up the lease, unless another builder has it by now. `finished` is False if the build failed."""
