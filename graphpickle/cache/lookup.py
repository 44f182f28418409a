"""The one look-up loop, for frames, graphs and exports alike, and the only place that falls back to plain torch.

A failure of the cache's own machinery is a bypass: the work is done as plain torch would do it, with one warning.
"""

import abc
import contextlib
import dataclasses
import itertools
import time
from typing import TYPE_CHECKING, Generic, TypeVar

from graphpickle._collector import without_collector
from graphpickle._compiler import Bypass
from graphpickle.cache.policy import Policy, log
from graphpickle.cache.reasons import reason_for, without_strings

if TYPE_CHECKING:
    from graphpickle._compiler.dependency import Dependency
    from graphpickle.cache.keys.entries import Entries, Match
    from graphpickle.cache.keys.manifests import Key, Manifest

T = TypeVar("T")


@dataclasses.dataclass
class Hit(Generic[T]):
    value: T
    key: "Key"
    seconds: float
    """How long plain torch takes to build it."""


@dataclasses.dataclass
class Miss:
    reasons: list[str]
    differing: "set[Dependency]" = dataclasses.field(default_factory=set)
    is_stale: bool = False
    """Whether verification found an entry that differs from a fresh trace."""


@dataclasses.dataclass
class Bypassed:
    reason: str
    cause: Exception | None = None
    """Set if the cache itself failed."""

    @classmethod
    def by(cls, error: Exception) -> "Bypassed":
        return cls(reason_for(error), None if isinstance(error, Bypass) else error)

    @property
    def reasons(self) -> list[str]:
        return [f"it cannot be cached: {self.reason}"]


@dataclasses.dataclass
class NewEntry:
    key: "Key"
    manifest: "Manifest | None"
    body: bytes


@dataclasses.dataclass
class Result(Generic[T]):
    value: T
    found: Hit[T] | Miss | Bypassed
    seconds_saved: float = 0.0
    is_built: bool = False
    key: "Key | None" = None
    """That of the entry which holds the value now."""
    not_stored: Bypassed | None = None
    """Why the value was built, but could not be stored."""

    def is_plain_miss(self) -> bool:
        return isinstance(self.found, Miss) and not self.found.is_stale


class Task(abc.ABC, Generic[T]):
    """One thing to look up, and to build if that fails. Only `build`, `plain` and `instead` may raise to the user."""

    label: str
    case: str = ""
    """Processes with the same case wait for each other's build."""

    @abc.abstractmethod
    def entries(self) -> "Entries":
        """Work out what is known of the key before a trace."""

    @abc.abstractmethod
    def load(self, match: "Match") -> Hit[T] | None:
        """None if the entry refers to another that is gone."""

    def instead(self, found: Miss | Bypassed) -> T | None:
        """What to return in place of building, if building is not allowed."""
        return None

    @abc.abstractmethod
    def recording(self) -> contextlib.AbstractContextManager[object]:
        """`build` runs within this."""

    @abc.abstractmethod
    def build(self) -> T: ...

    @abc.abstractmethod
    def entry_for(self, value: T, entries: "Entries") -> NewEntry | None:
        """None if there is nothing to store."""

    @abc.abstractmethod
    def difference(self, hit: Hit[T], fresh: T) -> str | None:
        """For verification. This follows `load`, `build` and `entry_for`."""

    @abc.abstractmethod
    def plain(self) -> T:
        """Do the work as plain torch would."""


def look_up(task: Task[T], entries: "Entries") -> Hit[T] | None:
    for match in entries.search():
        try:
            if hit := task.load(match):
                return hit
        except Exception as error:
            log.warning("an entry of %s cannot be loaded and counts as a miss: %s", task.label, reason_for(error))
    return None


def obtain(policy: Policy, task: Task[T]) -> Result[T]:
    started = time.perf_counter()
    found: Hit[T] | Miss | Bypassed
    try:
        entries = without_collector(task.entries)
        found = without_collector(lambda: look_up(task, entries) or Miss(*entries.explain_miss()))
    except Exception as error:
        found = Bypassed.by(error)
    if isinstance(found, Hit) and not policy.verify:
        return Result(found.value, found, found.seconds - (time.perf_counter() - started), key=found.key)
    if not isinstance(found, Hit) and (value := task.instead(found)) is not None:
        return Result(value, found)
    if isinstance(found, Bypassed):
        return Result(task.plain(), found, is_built=True)
    with contextlib.ExitStack() as lock, contextlib.ExitStack() as recording:
        try:
            if isinstance(found, Miss):
                lock.enter_context(entries.building(task.case))
                if not policy.verify and (hit := look_up(task, entries)):  # Another process has just built it.
                    return Result(hit.value, hit, max(0.0, hit.seconds - (time.perf_counter() - started)), key=hit.key)
            recording.enter_context(task.recording())
        except Exception as error:
            found = Bypassed.by(error)
        if isinstance(found, Bypassed):
            lock.close()
            return Result(task.plain(), found, is_built=True)
        result = Result(task.build(), found, is_built=True)
        try:
            recording.close()
            without_collector(lambda: _store(task, entries, result))
        except Exception as error:  # Failing to store a result is no reason to lose it.
            result.not_stored = Bypassed.by(error)
            with contextlib.suppress(Exception):
                if isinstance(result.found, Hit):
                    _withdraw(entries, result, result.found, "the trace cannot be stored")
                entries.note_bypass(result.not_stored.reason)
        return result


def _store(task: Task[T], entries: "Entries", result: Result[T]) -> None:
    entry = task.entry_for(result.value, entries)
    if isinstance(result.found, Hit):
        difference = task.difference(result.found, result.value)
        if difference is None:
            result.key = result.found.key
            return
        _withdraw(entries, result, result.found, difference)
    if entry is not None:
        entries.add(entry.manifest, entry.key, entry.body)
        result.key = entry.key


def _withdraw(entries: "Entries", result: Result[T], stale: Hit[T], difference: str) -> None:
    result.found = Miss([f"the entry differs from a fresh trace: {without_strings(difference)}"], is_stale=True)
    entries.withdraw(stale.key)


def report(policy: Policy, label: str, result: Result[T]) -> None:
    """Count a result, and warn of what was not cached."""
    found = result.found
    if isinstance(found, Hit):
        policy.hit(label, result.seconds_saved)
    elif isinstance(found, Miss):
        if found.is_stale:
            log.warning("%s is traced anew, and its entry replaced: %s", label, found.reasons[0])
        policy.miss(label, found.reasons)
    if problem := found if isinstance(found, Bypassed) else result.not_stored:
        warn_of(policy, label, problem)


def warn_of(policy: Policy, label: str, problem: Bypassed, outcome: str = "is not cached") -> None:
    """A failure of the cache itself would repeat for every function, so it is said once for all of them."""
    is_general = problem.cause is not None or problem.reason.startswith("torch ")
    policy.say_once(f"{label} {outcome}: {problem.reason}", problem.reason if is_general else "")


def step_aside(policy: Policy, label: str, error: Exception) -> None:
    """For a failure before there is anything to look up. The caller goes on with plain torch."""
    problem = Bypassed.by(error)
    policy.raise_if_strict(label, problem.reasons, error)
    warn_of(policy, label, problem)


def first_difference(stored: list[str], fresh: list[str]) -> str | None:
    for old, new in itertools.zip_longest(stored, fresh, fillvalue="nothing"):
        if old != new:
            return f"the entry has `{old}` where the trace has `{new}`"
    return None
