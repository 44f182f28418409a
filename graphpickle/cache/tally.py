"""Counts and explains the hits and misses of one cache object."""

import dataclasses
import logging
import threading

log = logging.getLogger("graphpickle.cache")

LOGGED_REASONS = 3


@dataclasses.dataclass(frozen=True)
class Stats:
    """`hits` and `misses` count this object's look-ups. `entries` and `bytes` are those of the local folder."""

    location: str
    folder: str
    entries: int
    bytes: int
    max_bytes: int
    hits: int
    misses: int


class Tally:
    def __init__(self) -> None:
        self.hits = self.misses = 0
        self.reasons: list[str] = []
        self._lock = threading.Lock()

    def hit(self, label: str) -> None:
        with self._lock:
            self.hits += 1
        log.debug("hit: %s", label)

    def miss(self, label: str, reasons: list[str]) -> None:
        with self._lock:
            self.misses += 1
            self.reasons = reasons
        more = f"; and {len(reasons) - LOGGED_REASONS} more" if len(reasons) > LOGGED_REASONS else ""
        log.info("miss: %s: %s%s", label, "; ".join(reasons[:LOGGED_REASONS]), more)
