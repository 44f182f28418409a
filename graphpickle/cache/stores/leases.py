"""Leases: locks on a server that expire, so that one machine builds an entry while the rest wait.

A thread renews the lease while the build runs. If the builder dies, its lease expires and one waiter takes over. If it
finishes, all waiters go on at once. Leases only save work, so if the server is down or refuses one, the caller builds.
"""

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from graphpickle.cache.stores.servers.base import Claim, LeasingServer, Server
from graphpickle.cache.stores.shared import Refused, SharedStore, Unavailable

LEASE_SECONDS = 10.0
_RENEWALS_PER_LEASE = 4
_POLL_SECONDS = 0.1

Result = TypeVar("Result")


class _Lease:
    def __init__(self, shared: SharedStore, name: str) -> None:
        self._shared, self._name = shared, name
        self._token, self._process = os.urandom(16), os.getpid()
        self._may_hold = False
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._renewer: threading.Thread | None = None
        self.is_over = False

    def acquire(self, deadline: float) -> None:
        claim = self._claim(has_waited=False)
        while claim is Claim.BUSY and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(_POLL_SECONDS, left))
            claim = self._claim(has_waited=True)
        if claim is Claim.GRANTED:
            arguments = weakref.ref(self), self._stop
            renewer = threading.Thread(target=_keep_renewing, args=arguments, name="graphpickle-lease", daemon=True)
            renewer.start()
            self._renewer = renewer

    def renew(self) -> None:
        self._ask(lambda server: server.renew(self._name, self._token, LEASE_SECONDS))

    def release(self, finished: bool) -> None:
        self.is_over = True
        if self._process != os.getpid():  # A forked child must not release its parent's lease.
            return
        self._stop.put(None)
        if self._renewer:
            self._renewer.join()
        if self._may_hold:
            self._ask(lambda server: server.release(self._name, self._token, finished))

    def _claim(self, has_waited: bool) -> Claim | None:
        self._may_hold = True  # If Ctrl-C comes before the answer, `release` must still ask the server.
        claim = self._ask(lambda server: server.claim(self._name, self._token, LEASE_SECONDS, has_waited))
        self._may_hold = claim is Claim.GRANTED
        return claim

    def _ask(self, request: Callable[[LeasingServer], Result]) -> Result | None:
        def checked(server: Server) -> Result:
            assert isinstance(server, LeasingServer)
            return request(server)

        try:
            return self._shared.ask(checked, writes=True)
        except (Unavailable, Refused):
            return None


_leases: weakref.WeakValueDictionary[tuple[int, int, str, str], _Lease] = weakref.WeakValueDictionary()
"""The leases being held, by process, thread, server and entry."""


@contextlib.contextmanager
def leased(shared: SharedStore, name: str, patience: float) -> Iterator[None]:
    """Hold the lease of `name`, or go on without it after `patience` seconds. It is reentrant within a thread."""
    key = os.getpid(), threading.get_ident(), shared.address, name
    outer = _leases.get(key)
    if not shared.has_leases or (outer and not outer.is_over):
        yield
        return
    lease = _leases[key] = _Lease(shared, name)
    finished = False
    try:
        lease.acquire(time.monotonic() + patience)
        yield
        finished = True
    finally:
        lease.release(finished)


def _keep_renewing(reference: weakref.ref[_Lease], stop: queue.SimpleQueue[None]) -> None:
    """The reference is weak, so that renewal stops even if `release` was interrupted."""
    while True:
        with contextlib.suppress(queue.Empty):
            return stop.get(timeout=LEASE_SECONDS / _RENEWALS_PER_LEASE)
        lease = reference()
        if lease is None or lease.is_over:
            return
        lease.renew()
        del lease
