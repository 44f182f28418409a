"""Dynamo adds globals for a trace, whose names hold counters and ids. This finds a source for each, for any process."""

import builtins
import copyreg
import enum
import functools
import inspect
import random
import re
import sys
import typing
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from graphpickle._compiler import Bypass
from graphpickle._compiler.dynamo.recorder import Attempt
from graphpickle._compiler.dynamo.sources import Sources, has_root
from graphpickle._compiler.guards.kinds import FunctionGlobals, Guard, WeakIdentity
from graphpickle._compiler.introspect.origins import portable_name
from graphpickle._compiler.introspect.values import is_immutable

_REFERENCE = re.compile(r"\bG\['(\w+)'\](\(\))?|\b__import__\('([\w.]+)'\)")
_BY_NAME = ("__import_", "__builtins_dict")


class Aliases:
    def __init__(self, attempt: Attempt, sources: Sources, globals_before: set[str]) -> None:
        self.values = {
            name: value
            for name, value in (attempt.scope | sources.names["G"]).items()
            if name not in globals_before or name in attempt.output.installed_globals or name.startswith(_BY_NAME)
        }
        self.guards: list[Guard] = []
        """An alias stood for one object, so the source that replaces it has to keep leading to that object."""
        self._attempt, self._sources = attempt, sources
        self._found: dict[int, str] = {}

    def replaced_in(self, expression: str) -> str:
        def replace(found: re.Match[str]) -> str:
            name, call, imported = found.groups("")
            if imported:
                return f"module({portable_name(imported.partition('.')[0])!r})"
            if name not in self.values:
                return found[0]
            if call and type(self.values[name]) is weakref.ref:
                return self.source_of(self.values[name]())
            return self.expression_for(name) + call

        return _REFERENCE.sub(replace, expression)

    def expression_for(self, name: str) -> str:
        value = self.values[name]
        if name.startswith("__gen_rand_values"):
            return _draws(self._attempt.output.random_calls)
        return f"weakref({self.source_of(value())})" if type(value) is weakref.ref else self.source_of(value)

    def source_of(self, value: object) -> str:
        if isinstance(value, enum.Enum) and type(value).__members__.get(value.name) is value:
            return f"{self.source_of(type(value))}[{value.name!r}]"
        if isinstance(value, enum.Flag):
            return f"{self.source_of(type(value))}({value.value!r})"
        if type(value) is MethodType and getattr(value.__self__, value.__name__, None) == value:
            return f"{self.source_of(value.__self__)}.{value.__name__}"  # such as a named tuple's `_make`
        if type(value) is MethodDescriptorType:
            return f"{self.source_of(value.__objclass__)}.{value.__name__}"
        if type(value) is tuple:
            return f"({''.join(f'{self.source_of(item)}, ' for item in value)})"
        if typing.get_origin(value) is not None or isinstance(value, type(typing.ClassVar)):
            return self._type_hint(value)
        if id(value) not in self._found:
            self._found[id(value)] = _name_of(value) or self._search(value)
        return self._found[id(value)]

    def _type_hint(self, hint: Any) -> str:
        """Made anew from its parts, as pickle would."""
        reducer = copyreg.dispatch_table.get(type(hint))
        recipe: Any = reducer(hint) if reducer else hint.__reduce__()
        if isinstance(recipe, str):
            return f"module('typing').{recipe}"
        return f"{self.source_of(recipe[0])}(*{self.source_of(recipe[1])})"

    def _search(self, value: object) -> str:
        """Globals of no imported module, such as a GraphModule's, are reached through a function that has them."""
        for source, candidate in self._candidates():
            if candidate is value:
                self.guards.append(WeakIdentity(source))
                return source
            if type(candidate) is FunctionType and candidate.__globals__ is value:
                self.guards.append(FunctionGlobals(source))
                return f"{source}.__globals__"
        raise Bypass(f"the trace refers to a {type(value).__name__} that exists only in this process")

    def _candidates(self) -> Iterator[tuple[str, Any]]:
        """What Dynamo reached by a source without such an alias, and the functions of those objects."""
        for name in dict.fromkeys([*self._attempt.wrapped, *(guard.name for guard in self._attempt.guards)]):
            used = [found[1] for found in _REFERENCE.finditer(name) if found[1] in self.values]
            if not has_root(name) or not all(alias.startswith(_BY_NAME) for alias in used):
                continue
            source = self.replaced_in(name).removesuffix(".__code__")
            value = self._sources.value(source)
            yield from ((source, value), (f"type({source})", type(value)))
            if inspect.ismethod(value):
                yield f"{source}.__func__", value.__func__
            for depth, base in enumerate(type(value).__mro__):
                functions = [pair for pair in vars(base).items() if type(pair[1]) is FunctionType]
                yield from ((f"type({source}).__mro__[{depth}].{member}", function) for member, function in functions)


def _name_of(value: object) -> str | None:
    if type(value) in (int, bool, str, bytes, type(None)) or value is ...:
        return f"({value!r})"
    if value is type(None):
        return "type(None)"
    if value is vars(builtins):
        return "builtins"
    if type(value) is dict and (home := getattr(value.get("__spec__"), "name", None)):
        # Dynamo cannot find the globals of a module that goes by another name, as `collections.abc` does.
        return f"vars(module({home!r}))" if getattr(sys.modules.get(home), "__dict__", None) is value else None
    if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
        return f"module({portable_name(value.__name__)!r})"
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        for name in (value.__qualname__, value.__name__):
            found = functools.reduce(
                lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(value.__module__)
            )
            if found is value:
                return f"module({portable_name(value.__module__)!r}).{name}"
    return None


def _draws(calls: list[tuple[Any, list[object], dict[str, object]]]) -> str:
    """A function that makes the calls to Python's `random` which Dynamo repeats each time that the frame runs."""
    spelled = []
    for function, args, kwargs in calls:
        if getattr(random, function.__name__, None) != function or not is_immutable((*args, *kwargs.values())):
            raise Bypass("the trace draws from a random.Random that exists only in this process")
        spelled.append(f"module('random').{function.__name__}(*{args!r}, **{kwargs!r})")
    return f"without_dynamo(lambda: [{', '.join(spelled)}])"
