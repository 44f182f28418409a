"""The globals that Dynamo adds for a trace, whose names hold counters and ids, as paths for any process."""

import builtins
import inspect
import re
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from graphpickle.cache.compile.paths import Paths, has_root
from graphpickle.cache.compile.torch_private.recording import Attempt
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.indexes import Probe

_REFERENCE = re.compile(r"\bG\['(\w+)'\](\(\))?|\b__import__\('([\w.]+)'\)")
_BY_NAME = ("__import_", "__builtins_dict")


class Aliases:
    def __init__(self, attempt: Attempt, paths: Paths, globals_before: set[str]) -> None:
        self.values = {
            name: value
            for name, value in (attempt.scope | paths.names["G"]).items()
            if name not in globals_before or name in attempt.output.installed_globals or name.startswith(_BY_NAME)
        }
        self.probes: list[Probe] = []
        """An alias stood for one object, so the path that replaces it has to keep leading there."""
        self._attempt, self._paths = attempt, paths
        self._found: dict[int, str] = {}

    def replaced_in(self, expression: str) -> str:
        def replace(found: re.Match[str]) -> str:
            name, call, imported = found.groups("")
            if imported:
                return f"module({imported.partition('.')[0]!r})"
            if name not in self.values:
                return found[0]
            if call and type(self.values[name]) is weakref.ref:
                return self._path_to(self.values[name]())
            return self.expression_for(name) + call

        return _REFERENCE.sub(replace, expression)

    def expression_for(self, name: str) -> str:
        value = self.values[name]
        return f"weakref({self._path_to(value())})" if type(value) is weakref.ref else self._path_to(value)

    def _path_to(self, value: object) -> str:
        if id(value) not in self._found:
            self._found[id(value)] = _name_of(value) or self._search(value)
        return self._found[id(value)]

    def _search(self, value: object) -> str:
        """Globals of no imported module, such as a GraphModule's, are reached through a function that has them."""
        for path, candidate in self._candidates():
            if candidate is value:
                self.probes.append(("identity of", path))
                return path
            if type(candidate) is FunctionType and candidate.__globals__ is value:
                self.probes.append(("globals of", path))
                return f"{path}.__globals__"
        raise Uncacheable(f"the trace refers to a {type(value).__name__} that exists only in this process")

    def _candidates(self) -> Iterator[tuple[str, Any]]:
        """What Dynamo reached by a path without such an alias, and the functions of those objects."""
        for name in dict.fromkeys([*self._attempt.wrapped, *(guard.name for guard in self._attempt.guards)]):
            used = [found[1] for found in _REFERENCE.finditer(name) if found[1] in self.values]
            if not has_root(name) or not all(alias.startswith(_BY_NAME) for alias in used):
                continue
            path = self.replaced_in(name).removesuffix(".__code__")
            value = self._paths.value(path)
            yield path, value
            if inspect.ismethod(value):
                yield f"{path}.__func__", value.__func__
            for depth, base in enumerate(type(value).__mro__):
                functions = [pair for pair in vars(base).items() if type(pair[1]) is FunctionType]
                yield from ((f"type({path}).__mro__[{depth}].{member}", function) for member, function in functions)


def _name_of(value: object) -> str | None:
    if type(value) in (int, bool, str, bytes, type(None)):
        return f"({value!r})"
    if value is vars(builtins):
        return "builtins"
    if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
        return f"module({value.__name__!r})"
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        module, name = value.__module__, value.__name__
        return f"module({module!r}).{name}" if getattr(sys.modules.get(module), name, None) is value else None
    return None
