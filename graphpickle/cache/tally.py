"""Counts and explains the hits and misses of one cache object."""

import dataclasses
import logging
from collections.abc import Callable

log = logging.getLogger("graphpickle.cache")

LOGGED_REASONS = 3


@dataclasses.dataclass(frozen=True)
class Stats:
    """`hits` and `misses` count this object's look-ups. `entries` and `bytes` are those of the local folder.

    `seconds_saved` is what its hits of `export` and `compile` once took to build, less what they took to load.
    """

    location: str
    folder: str
    entries: int
    bytes: int
    max_bytes: int
    hits: int
    misses: int
    seconds_saved: float = 0.0


class Tally:
    """It takes no lock, which a forked child could inherit held. Under the GIL no thread switch falls within `+=`."""

    def __init__(self) -> None:
        self.hits = self.misses = 0
        self.seconds_saved = 0.0
        self.reasons: list[str] = []
        self.listeners: list[Callable[[int, int, float], None]] = []
        """Each is told what is added to the hits, the misses and the seconds saved."""

    def add(self, hits: int, misses: int, seconds_saved: float) -> None:
        self.hits += hits
        self.misses += misses
        self.seconds_saved += seconds_saved
        for listener in self.listeners:
            listener(hits, misses, seconds_saved)

    def hit(self, label: str, seconds_saved: float = 0.0) -> None:
        self.add(1, 0, seconds_saved)
        log.debug("hit: %s", label)

    def miss(self, label: str, reasons: list[str]) -> None:
        self.add(0, 1, 0.0)
        self.reasons = reasons
        more = f"; and {len(reasons) - LOGGED_REASONS} more" if len(reasons) > LOGGED_REASONS else ""
        log.info("miss: %s: %s%s", label, "; ".join(reasons[:LOGGED_REASONS]), more)
