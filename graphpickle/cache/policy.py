"""What all look-ups of one cache object share: its store, its settings and its counts."""

import dataclasses
import logging
import weakref
from collections.abc import Callable
from typing import Any, Literal

from graphpickle.cache.stores.store import Store
from graphpickle.errors import CacheMissError, InPython, Phrase
from graphpickle.switches import is_on

log = logging.getLogger("graphpickle.cache")

OnMiss = Literal["build", "eager", "raise"]
LOGGED_REASONS = 3


@dataclasses.dataclass(frozen=True)
class Stats:
    """What `GraphCache.stats` returns.

    Attributes:
        location: The cache's folder or URL.
        folder: The local folder.
        entries: How many entries the local folder holds.
        bytes: Their total size.
        max_bytes: The limit on that size.
        hits: How many of this object's look-ups were hits.
        misses: How many were misses.
        seconds_saved: About how long plain torch would have taken for the hits of `export` and `compile`, less the
            time that they took to load.
    """

    location: str
    folder: str
    entries: int
    bytes: int
    max_bytes: int
    hits: int
    misses: int
    seconds_saved: float = 0.0


class Policy:
    """It takes no lock, which a forked child could inherit held. Under the GIL no thread switch falls within `+=`."""

    def __init__(self, store: Store, verify: bool, on_miss: OnMiss) -> None:
        self.store, self.verify, self.on_miss = store, verify, on_miss
        self.is_disabled = is_on("GRAPHPICKLE_CACHE_DISABLE")
        self.checks_guards = is_on("GRAPHPICKLE_CACHE_CHECK_GUARDS")
        self.is_self_test = False
        self.hits = self.misses = 0
        self.seconds_saved = 0.0
        self.reasons: list[str] = []
        """Those of the latest miss."""
        self.listeners: list[Callable[[int, int, float], None]] = []
        """Each is told what is added to the hits, the misses and the seconds saved."""
        self.loaded: weakref.WeakValueDictionary[bytes, Callable[..., Any]] = weakref.WeakValueDictionary()
        """Compiled graphs in use, by their key, so that repeated blocks share one."""
        self.heard: set[str] = set()
        """The hook points that have fired in this cache's traces, for the self-test."""
        self._said: set[str] = set()

    def count(self, hits: int = 0, misses: int = 0, seconds_saved: float = 0.0) -> None:
        self.hits += hits
        self.misses += misses
        self.seconds_saved += seconds_saved
        for listener in self.listeners:
            listener(hits, misses, seconds_saved)

    def hit(self, label: str, seconds_saved: float = 0.0) -> None:
        self.count(hits=1, seconds_saved=seconds_saved)
        log.debug("hit: %s", label)

    def miss(self, label: str, reasons: list[str]) -> None:
        self.count(misses=1)
        self.reasons = reasons
        log.info("miss: %s: %s", label, summary_of(reasons))

    def raise_if_strict(self, label: str, reasons: list[str], cause: BaseException | None = None) -> None:
        if self.on_miss == "raise":
            remedy = Phrase("Run the program once with building allowed", InPython(', as with on_miss="build"'), ".")
            error = CacheMissError(
                f"the cache has no entry for {label}", reasons=reasons[:LOGGED_REASONS], remedy=remedy
            )
            raise error from cause

    def say_once(self, message: str, topic: str = "", level: int = logging.WARNING) -> None:
        """Log a message, unless one with the same `topic` was logged. The default topic is the message."""
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            log.log(level, "%s", message)


def summary_of(reasons: list[str]) -> str:
    more = f"; and {len(reasons) - LOGGED_REASONS} more" if len(reasons) > LOGGED_REASONS else ""
    return "; ".join(reasons[:LOGGED_REASONS]) + more
