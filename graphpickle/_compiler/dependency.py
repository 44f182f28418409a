"""A dependency is one thing that a trace's result depends on, named so that any process can observe it again.

A cache key is the hash of what a list of dependencies observes. Those that every call checks are in `guards/kinds.py`,
and those that only a look-up checks are in `cache/keys/dependencies.py`.
"""

import dataclasses
from collections.abc import Iterable
from types import CodeType
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from graphpickle._compiler.words import Words

if TYPE_CHECKING:
    from graphpickle._compiler.dynamo.sources import Sources

KINDS: dict[str, type["Dependency"]] = {}
"""Every subclass, by the name under which manifests store it."""


@dataclasses.dataclass(frozen=True)
class Dependency:
    """Subclasses are frozen dataclasses. A field holds text, a number, None, a dependency, or a tuple of those."""

    title: ClassVar[str] = ""
    is_about_machine: ClassVar[bool] = False
    """Whether `graphpickle cache check` can observe it without the program."""

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    def observe(self, observer: "Observer") -> str:
        """The present state, as text. Pass anything that may be a secret through `observer.describe`."""
        raise NotImplementedError

    def explain(self) -> str:
        """What to call it in the reason for a miss. The default is its title and its first field."""
        subject = next(iter(vars(self).values()), "")
        return f"{self.title} {subject}" if subject and isinstance(subject, str) else self.title

    def program_text(self) -> Iterable[str]:
        """The text in its fields that the program supplied. It is stored encrypted unless the source spells it."""
        return ()


class SetOrder(NamedTuple):
    """The order in which this process iterates over a set."""

    labels: tuple[str, ...]
    """The attribute or variable under which the set was found, and the keys that lead from there to the set."""
    text: str


class NativeCode(NamedTuple):
    """A function, class or object of an extension from outside the toolchain. No hook hears all its uses."""

    labels: tuple[str, ...]
    """As for a SetOrder."""
    module: str


@dataclasses.dataclass
class Reach:
    """What a description met besides plain values. Its lists have the same order in every process."""

    codes: set[CodeType] = dataclasses.field(default_factory=set)
    left_out: list[object] = dataclasses.field(default_factory=list)
    """What counts only if the trace used it: tensors, loggers, checkpoints' names, SetOrders and NativeCode."""
    objects: list[object] = dataclasses.field(default_factory=list)
    """Those that a program can tell apart with `is`."""
    docstrings: set[str] = dataclasses.field(default_factory=set)
    addresses: set[int] = dataclasses.field(default_factory=set)
    """Numbers that may be the `id` of an object."""
    origins: set[str] = dataclasses.field(default_factory=set)
    """The modules that define its classes and functions."""
    libraries: set[str] = dataclasses.field(default_factory=set)
    """Installed modules that it holds as values, and only names."""
    operators: set[str] = dataclasses.field(default_factory=set)
    namespaces: set[str] = dataclasses.field(default_factory=set)
    """Namespaces of operators. The empty name stands for `torch.ops` itself."""
    memoized: set[str] = dataclasses.field(default_factory=set)
    """Functions under `lru_cache`, as "module:qualified name"."""

    def include(self, other: "Reach") -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            if theirs:
                (ours.extend if type(ours) is list else ours.update)(theirs)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Observer(Protocol):
    """What a dependency may use to observe the present."""

    words: Words
    given: dict[str, str]
    """The settings that are known before a trace, by name."""
    may_import: bool
    """False for a manifest that a stranger may have written."""

    @property
    def sources(self) -> "Sources":
        """The frame's values. Raises Bypass where there is no frame."""

    def describe(self, value: object, label: str | None = None) -> str:
        """Text that is equal in two processes only if a trace could not tell the values apart."""

    def reach_of(self, dependency: Dependency) -> Reach: ...
