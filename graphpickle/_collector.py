"""Pausing the garbage collector, which would otherwise scan a growing graph again and again.

The collector is one for all threads. A call pauses it only if it is the only one running, and only until it ends
itself, so calls that overlap cannot keep it off. There is no lock, which a fork could leave held.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_running: dict[object, bool] = {}  # for each call: whether it pauses the collector


def without_collector(work: Callable[[], T]) -> T:
    """No context manager, since Ctrl-C can stop an __exit__ before its first line. It cannot skip a `finally`."""
    _watch_forks()
    call, pauses = object(), False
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
        os.register_at_fork(after_in_child=_forget_other_threads)


def _forget_other_threads() -> None:
    if any(_running.values()):
        gc.enable()
    _running.clear()
