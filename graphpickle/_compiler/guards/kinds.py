"""One class for each kind of guard.

A guard is observed when an entry is looked up, as part of its key. If the entry fits, the guard is installed on the
live values, and checks at every later call that they are still the same. `translate.py` makes them of Dynamo's guards.
"""

import ast
import collections
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from graphpickle._compiler.dependency import Dependency, Observer
from graphpickle._compiler.dynamo.sources import program_text
from graphpickle._compiler.guards import tensors
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import is_toolchain, portable_name

if TYPE_CHECKING:
    from graphpickle._compiler.guards.tree import GuardTree

SourceDependency = TypeVar("SourceDependency", bound="OnSource")


class Guard(Dependency):
    def install(self, tree: "GuardTree") -> None:
        """Add a check to `tree` that passes for as long as `observe` would give what it gives now."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class OnSource(Dependency):
    """A dependency on the value at one source."""

    source: str

    def value(self, observer: Observer) -> Any:
        return observer.sources.value(self.source)

    def described(self, observer: Observer) -> str:
        name = observer.sources.step(self.source).argument
        return observer.describe(self.value(observer), name if isinstance(name, str) and name.isidentifier() else None)

    def renamed(self: "SourceDependency", rename: Callable[[str], str]) -> "SourceDependency":
        return dataclasses.replace(self, source=rename(self.source))

    def program_text(self) -> Iterable[str]:
        return program_text(self.source)


class Description(OnSource):
    """What Dynamo read without a guard. It is checked at look-up only, since torch.compile takes it to be constant."""

    title = "description of"

    def observe(self, observer: Observer) -> str:
        return self.described(observer)


class IterationOrder(OnSource):
    """That of a set that Dynamo may have iterated over. It too is checked at look-up only."""

    title = "order of"

    def observe(self, observer: Observer) -> str:
        return observer.describe(tuple(map(shallow_key, self.value(observer))))


class TypeOf(OnSource, Guard):
    title = "type of"

    def observe(self, observer: Observer) -> str:
        return observer.describe(type(self.value(observer)))

    def install(self, tree: "GuardTree") -> None:
        tree.match_type(self.source)


class Identity(OnSource, Guard):
    """Another process has other objects, so a look-up compares descriptions. Later calls compare identities."""

    title = "object"

    def observe(self, observer: Observer) -> str:
        return self.described(observer)

    def install(self, tree: "GuardTree") -> None:
        tree.match_identity(self.source)


class WeakIdentity(OnSource, Guard):
    """The same for a tensor or an optimizer, whose contents have guards of their own."""

    title = "identity of"

    def observe(self, observer: Observer) -> str:
        return observer.describe(type(self.value(observer)))

    def install(self, tree: "GuardTree") -> None:
        tree.pinned.add(self.source)
        tree.match_identity(self.source)


class ModuleIdentity(Identity):
    """A Python module. Each attribute that was read from it has a guard of its own."""

    title = "module"

    def observe(self, observer: Observer) -> str:
        return portable_name(self.value(observer).__name__)


class FunctionGlobals(OnSource, Guard):
    """Equal code reads other globals in another module, and is traced otherwise under `allow_in_graph`."""

    title = "globals and decorators of"

    def observe(self, observer: Observer) -> str:
        function = self.value(observer)
        scope = function.__globals__
        home = "the frame's" if scope is observer.sources.names["G"] else portable_name(scope.get("__name__"))
        return f"{home} {values.dynamo_treatment(function)}".strip()

    def install(self, tree: "GuardTree") -> None:
        tree.match_identity(f"{self.source}.__globals__")


class Value(OnSource, Guard):
    title = "value"

    def observe(self, observer: Observer) -> str:
        return self.described(observer)

    def install(self, tree: "GuardTree") -> None:
        tree.match_value(self.source)


class HookId(Value):
    """A key of a module's hook table. The number itself depends on what else the process has hooked."""

    title = "hook"

    def observe(self, observer: Observer) -> str:
        return "absent" if self.value(observer) is None else "present"


class Length(OnSource, Guard):
    title = "length of"

    def observe(self, observer: Observer) -> str:
        return str(length(self.value(observer)))

    def install(self, tree: "GuardTree") -> None:
        tree.match_length(self.source)


class Keys(OnSource, Guard):
    title = "keys of"

    def observe(self, observer: Observer) -> str:
        container = self.value(observer)
        if container is sys.modules:  # torch imports more of itself as it works.
            return observer.describe(tuple(name for name in list(container) if not is_toolchain(name)))
        found = tuple(map(shallow_key, keys(container)))
        has_own_order = not isinstance(container, set | frozenset) or all(type(key) is int for key in found)
        return observer.describe(found if has_own_order else tuple(sorted(map(observer.describe, found))))

    def install(self, tree: "GuardTree") -> None:
        tree.match_keys(self.source)


class KeywordNames(Keys):
    """Keyword arguments whose order the trace did not use."""

    def observe(self, observer: Observer) -> str:
        return " ".join(map(observer.words.shown, sorted(self.value(observer)))) or "none"


class HookIds(Keys):
    title = "hooks in"

    def observe(self, observer: Observer) -> str:
        return str(len(self.value(observer)))


@dataclasses.dataclass(frozen=True)
class Contains(OnSource, Guard):
    key: str
    """The `repr` of a plain value."""

    def observe(self, observer: Observer) -> str:
        return str(contains(self.value(observer), _literal(self.key)))

    def install(self, tree: "GuardTree") -> None:
        tree.match_membership(self.source, _literal(self.key))

    def explain(self) -> str:
        return f"{self.key} in {self.source}"

    def program_text(self) -> Iterable[str]:
        return program_text(self.explain())


@dataclasses.dataclass(frozen=True)
class HasAttribute(OnSource, Guard):
    name: str

    def observe(self, observer: Observer) -> str:
        return str(hasattr(self.value(observer), self.name))

    def install(self, tree: "GuardTree") -> None:
        name = self.name
        if not hasattr(tree.value(self.source), name):
            tree.manager(self.source).add_no_hasattr_guard(name, [self.explain()], None)
        elif name.isidentifier():
            tree.manager(f"{self.source}.{name}")  # Taking the step is the check.
        else:
            tree.check(self.source, lambda other: hasattr(other, name))

    def explain(self) -> str:
        return f"hasattr({self.source}, {self.name!r})"

    def program_text(self) -> Iterable[str]:
        return program_text(self.explain())


@dataclasses.dataclass(frozen=True)
class TensorMatch(OnSource, Guard):
    dynamic_sizes: tuple[int, ...] = ()
    dynamic_strides: tuple[int, ...] = ()
    title = "tensor"

    def observe(self, observer: Observer) -> str:
        tensor = self.value(observer)
        sizes, strides = tensors.fixed_geometry(tensor, self.dynamic_sizes, self.dynamic_strides)
        dtype, device, requires_grad, keys = values.tensor_kind(tensor)
        kind = observer.describe(type(tensor)).removeprefix("class ").removeprefix("torch.")
        about = f"strides {strides}, {observer.describe(device)}, {requires_grad=}, dispatch keys {keys:x}"
        return f"{dtype} {kind} of shape {sizes} ({about})"

    def install(self, tree: "GuardTree") -> None:
        tensor = tree.value(self.source)
        geometry = tensors.fixed_geometry(tensor, self.dynamic_sizes, self.dynamic_strides)
        kind = (type(tensor), torch._C._dispatch_keys(tensor))
        tree.remember(type(tensor))
        tree.manager(self.source).add_tensor_match_guard(tensor, *geometry, self.source, [self.explain()], None, *kind)


@dataclasses.dataclass(frozen=True)
class TensorMarks(OnSource, Guard):
    """What `mark_dynamic`, `mark_static_address` and their relatives had set on the traced tensor."""

    shape_marks: tuple[str, ...]
    address: str | None
    title = "fitting marks of"

    def observe(self, observer: Observer) -> str:
        is_weight = tensors.is_in_a_module(self.source)
        return str(tensors.marks_fit(self.value(observer), is_weight, self.shape_marks, self.address))

    def install(self, tree: "GuardTree") -> None:
        traced = self.shape_marks
        if tree.is_argument(self.source):
            tree.check(self.source, lambda tensor: not tensor.__dict__ or tensors.shape_marks_fit(tensor, traced))


@dataclasses.dataclass(frozen=True)
class SameObject(OnSource, Guard):
    other: str

    def observe(self, observer: Observer) -> str:
        return str(self.value(observer) is observer.sources.value(self.other))

    def install(self, tree: "GuardTree") -> None:
        tree.match_aliasing(self.source, self.other)

    def explain(self) -> str:
        return f"{self.source} is {self.other}"

    def program_text(self) -> Iterable[str]:
        return program_text(self.explain())


class Condition(OnSource, Guard):
    """A guard on symbolic sizes or floats. Its source is the whole comparison."""

    title = "condition"

    def observe(self, observer: Observer) -> str:
        return str(bool(observer.sources.evaluate(self.source)))

    def install(self, tree: "GuardTree") -> None:
        tree.conditions.append(self.source)


@dataclasses.dataclass(frozen=True)
class OnSources(Guard):
    sources: tuple[str, ...]

    def program_text(self) -> Iterable[str]:
        return program_text(" ".join(self.sources))


class Aliasing(OnSources):
    title = "which inputs are one object"

    def observe(self, observer: Observer) -> str:
        return str(values.first_of_each(*map(observer.sources.value, self.sources)))

    def install(self, tree: "GuardTree") -> None:
        tree.match_distinct(self.sources)  # Those that were one object have a SameObject guard.


class MemoryOverlap(OnSources):
    title = "overlap of inputs"

    def observe(self, observer: Observer) -> str:
        return observer.describe(values.shared_memory(*map(observer.sources.value, self.sources)))

    def install(self, tree: "GuardTree") -> None:
        arguments = list(filter(tree.is_argument, self.sources))
        if len(arguments) > 1:
            expected = values.shared_memory(*map(tree.value, arguments))
            tree.conditions.append(f"shared_memory({', '.join(arguments)}) == {expected!r}")


# Dynamo has traced the methods of a container's subclass. Its guards are about the plain container beneath them.


def length(container: Any) -> int:
    for base in (dict, list, tuple, set):
        if isinstance(container, base):
            return base.__len__(container)  # type: ignore[arg-type]
    return len(container)


def keys(container: Any) -> tuple[Any, ...]:
    for base in (collections.OrderedDict, dict):
        if isinstance(container, base):
            return tuple(base.keys(container))
    return tuple(container.keys() if isinstance(container, Mapping) else container)


def contains(container: Any, key: object) -> bool:
    for base in (dict, set):
        if isinstance(container, base):
            return base.__contains__(container, key)  # type: ignore[operator]
    return key in container


def shallow_key(key: object) -> object:
    """A key without what it holds: Dynamo guards that apart, where it reads it."""
    if not isinstance(key, torch.Tensor | torch.nn.Module | type) and not inspect.isroutine(key):
        return key
    named: Any = key if isinstance(key, type) or inspect.isroutine(key) else type(key)
    return portable_name(getattr(named, "__module__", None)), named.__qualname__


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)
