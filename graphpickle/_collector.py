"""Pausing the garbage collector, which would otherwise scan a growing graph again and again.

The collector is one for all threads. A call pauses it only if it is the only one running, and only until it ends
itself, so calls that overlap cannot keep it off. There is no lock, which a fork could leave held.

Python has locks of its own, for modules that are being imported, and a first load imports much of torch. So a fork
waits for such an import to end.
"""

import functools
import gc
import os
import threading
import time
from collections.abc import Callable
from importlib._bootstrap import _module_locks  # type: ignore[attr-defined]
from typing import TypeVar

T = TypeVar("T")

_LONGEST_WAIT = 60  # seconds. The importing thread may itself be waiting for the one that forks.

_running: dict[tuple[int, object], bool] = {}  # by thread and call: whether it pauses the collector


def without_collector(work: Callable[[], T]) -> T:
    """No context manager, since Ctrl-C can stop an __exit__ before its first line. It cannot skip a `finally`."""
    _watch_forks()
    call, pauses = (threading.get_ident(), object()), False
    try:
        _running[call] = pauses = not _running and gc.isenabled()
        if pauses:
            gc.disable()
        return work()
    finally:
        try:
            if pauses:
                gc.enable()
        finally:
            _running.pop(call, None)


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):  # where it is absent, so is fork
        os.register_at_fork(before=_wait_for_imports, after_in_child=_forget_other_threads)


def _wait_for_imports() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while _another_call_is_importing() and time.monotonic() < deadline:
        time.sleep(0.01)


def _another_call_is_importing() -> bool:
    """Told from the locks, since walking the frames of a running thread can crash Python."""
    others = {thread for thread, _ in list(_running)} - {threading.get_ident()}
    locks = [reference() for reference in _module_locks.copy().values()]
    return any(lock is not None and lock.owner in others for lock in locks)


def _forget_other_threads() -> None:
    if any(_running.values()):
        gc.enable()
    _running.clear()
