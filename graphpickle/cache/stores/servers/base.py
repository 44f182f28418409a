"""What a server has to do. Deadlines, pauses, signatures, forks and hiding passwords are its caller's business."""

import abc
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple


class Head(NamedTuple):
    start: bytes
    """The entry's first HEAD_BYTES, or all of a shorter one."""
    size: int


class Server(abc.ABC):
    """Bytes under names of 64 hex digits. Several threads call it at once, and any exception counts as a failure."""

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
        """Of the entries alone, where the server holds other data too."""

    @abc.abstractmethod
    def head(self, name: str) -> Head | None:
        """None if there is no such entry. This also shows that the server is alive while another call is busy."""


class Claim(enum.Enum):
    GRANTED = enum.auto()
    BUSY = enum.auto()
    FINISHED = enum.auto()
    """The holder whom the caller waited for has finished its build."""


class LeasingServer(Server):
    """A server that can also let one machine build while the rest wait. A `token` stands for one builder."""

    @abc.abstractmethod
    def claim(self, name: str, token: bytes, seconds: float, has_waited: bool) -> Claim:
        """Take the lease if it is free. One who `has_waited` takes it only from a holder who did not finish."""

    @abc.abstractmethod
    def renew(self, name: str, token: bytes, seconds: float) -> None:
        """Do nothing if another has the lease by now."""

    @abc.abstractmethod
    def release(self, name: str, token: bytes, finished: bool) -> None:
        """Do nothing if another has the lease by now."""
