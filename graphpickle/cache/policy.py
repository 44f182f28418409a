"""What `export` and `compile` share of one cache: its store, its counts, and what to do on a hit and on a miss."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

from graphpickle.cache.stores.store import Store
from graphpickle.cache.tally import LOGGED_REASONS, Tally
from graphpickle.errors import CacheMissError, InPython, Phrase

log = logging.getLogger("graphpickle.cache")


class Policy:
    def __init__(self, store: Store, verify: bool, may_build: bool) -> None:
        self.store, self.verify, self.may_build = store, verify, may_build
        self.tally = Tally()
        self.loaded: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()
        """Compiled graphs in use, by the name of their entry, so that repeated blocks share one."""
        self._said: set[str] = set()

    def miss(self, label: str, reasons: list[str]) -> None:
        """Count a miss, before anything is built for it."""
        self.tally.miss(label, reasons)
        self.require_building(label, reasons)

    def require_building(self, label: str, reasons: list[str]) -> None:
        if not self.may_build:
            remedy = Phrase("Run the program once with building allowed", InPython(', as with on_miss="build"'), ".")
            raise CacheMissError(f"the cache has no entry for {label}", reasons=reasons[:LOGGED_REASONS], remedy=remedy)

    def mismatch(self, label: str, difference: str) -> None:
        log.warning("the entry of %s differs from a fresh trace, and is replaced: %s", label, difference)
        self.tally.miss(label, [f"the entry differs from a fresh trace: {difference}"])

    def forgo(self, label: str, reason: str) -> None:
        """For what is about to be built and cannot be stored."""
        self.require_building(label, [f"it cannot be cached: {reason}"])
        self.say_once(logging.WARNING, f"{label} is not cached: {reason}")

    def say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, "%s", message)
