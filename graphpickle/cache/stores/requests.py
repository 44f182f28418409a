"""One request to a server, with a bounded wait.

The request runs in a thread, since socket timeouts cover neither DNS look-ups nor a slow trickle of bytes. Meanwhile,
small probe requests check that the server is alive. The wait ends after `timeout` seconds without any answer. While
probes are answered, the request gets extra time in proportion to the entry's size.
"""

import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from graphpickle.cache.stores.servers.base import Server

SLOWEST_BYTES_PER_SECOND = 32 << 10
NO_ENTRY = "0" * 64

Result = TypeVar("Result")


class Overdue(Exception):
    """The request timed out, though it may still succeed in the background. `is_alive`: probes were answered."""

    def __init__(self, seconds: float, is_alive: bool) -> None:
        super().__init__(f"no answer in {seconds:.3g} s")
        self.is_alive = is_alive


@dataclasses.dataclass(frozen=True)
class _Reply:
    to_probe: bool
    value: Any = None
    error: Exception | None = None


def run_request(
    server: Server, request: Callable[[Server], Result], timeout: float, name: str = NO_ENTRY, size: int = 0
) -> Result:
    """Raises the request's own error, or Overdue. Its deadline grows with `size`, or the size of the entry `name`."""
    replies: queue.SimpleQueue[_Reply] = queue.SimpleQueue()
    _start(server, request, replies, is_probe=False)
    started = last_heard = time.monotonic()
    is_probing = False
    while True:
        silence_ends = last_heard + timeout
        allowance = timeout + size / SLOWEST_BYTES_PER_SECOND
        deadline = min(silence_ends, started + allowance)
        wake = deadline if is_probing else min(deadline, last_heard + timeout / 3)
        try:
            reply = replies.get(timeout=max(0.0, wake - time.monotonic()))
        except queue.Empty:
            if wake == deadline:
                is_alive = deadline < silence_ends
                raise Overdue(allowance if is_alive else timeout, is_alive) from None
            _start(server, lambda server: server.head(name), replies, is_probe=True)
            is_probing = True
            continue
        if not reply.to_probe:
            if reply.error:
                raise reply.error
            return reply.value
        if not reply.error:
            last_heard, is_probing = time.monotonic(), False
            size = max(size, reply.value.size if reply.value else 0)


def _start(
    server: Server, request: Callable[[Server], object], replies: queue.SimpleQueue[_Reply], is_probe: bool
) -> None:
    def work() -> None:
        try:
            replies.put(_Reply(is_probe, value=request(server)))
        except Exception as error:
            replies.put(_Reply(is_probe, error=error))

    threading.Thread(target=work, name="graphpickle-cache", daemon=True).start()
