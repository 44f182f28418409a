"""What happened while a trace ran, as an append-only log. `cache/keys/derive.py` turns it into dependencies."""

from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeVar

from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.words import Words


class Ran(NamedTuple):
    """Code outside the toolchain really ran, so nothing guards what it read."""

    code: CodeType
    scope: dict[str, Any]


class Inlined(NamedTuple):
    """Dynamo interpreted this code, and guards what it read."""

    code: CodeType
    scope: dict[str, Any]


class Restarted(NamedTuple):
    """Dynamo began the frame anew. What it inlined before decided only where the graph breaks."""


class Observed(NamedTuple):
    """A dependency was observed before the code that reads it could change it."""

    dependency: Dependency


class Needs(NamedTuple):
    """A dependency to observe once the trace is over."""

    dependency: Dependency


class Computed(NamedTuple):
    """Strings that the trace held. They may come from outside the source code."""

    strings: frozenset[str]


class Named(NamedTuple):
    """Names that Dynamo looked for although no traced code spells them."""

    names: frozenset[str]


class Searched(NamedTuple):
    """Dynamo held the object at this source, and may have looked in vain for a name in it."""

    source: str


class Listed(NamedTuple):
    """Dynamo may have listed or counted all the names in the object at this source."""

    source: str


class HeldModule(NamedTuple):
    """The trace held a Python module as a value, so it may have read anything in it."""

    module: ModuleType


class HeldLibrary(NamedTuple):
    """Dynamo held a module of the toolchain, and may have read the members that it had words for."""

    name: str


class Imported(NamedTuple):
    name: str
    by_dynamo: bool = False
    """Dynamo also imports for itself. Such an import counts only if the trace had the name at hand."""


class CalledOperator(NamedTuple):
    name: str


class CalledNative(NamedTuple):
    """A function of an extension module was called."""

    module: str


class GotLogger(NamedTuple):
    name: str


class ReadElements(NamedTuple):
    """The trace may have read the elements of a real tensor."""


class HeldGroup(NamedTuple):
    """Inlined code held a process group or a device mesh."""


class ReadImports(NamedTuple):
    """The trace looked into `sys.modules`."""


class SearchedModules(NamedTuple):
    """An installed library may have found one of the user's modules, through `sys.modules` or a frame."""


class TookId(NamedTuple):
    """The traced code used `id` as a key, as libraries do to tell which objects they have already met."""


class IteratedSet(NamedTuple):
    """Dynamo used the order of a set of strings, which follows the hash seed."""


class Included(NamedTuple):
    """The dependencies of a trace within this one: the backend's."""

    dependencies: tuple[Dependency, ...]
    words: Words
    ran_code: bool


class Refused(NamedTuple):
    """The trace did something that no key can cover."""

    reason: str


Event = TypeVar("Event")


class TraceLog:
    def __init__(self) -> None:
        self._events: list[object] = []

    def append(self, event: object) -> None:
        self._events.append(event)

    def __iter__(self) -> Iterator[object]:
        return iter(self._events)

    def of(self, kind: type[Event]) -> list[Event]:
        return [event for event in self._events if isinstance(event, kind)]

    def clear(self) -> None:
        """Once the key is made. Events refer to the program's objects, which must not be kept alive."""
        self._events.clear()
