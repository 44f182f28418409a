"""Observes the globals that a function can read when it first runs, before the trace can change them."""

import sys
from types import CodeType, ModuleType
from typing import Any

from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dependency import Dependency, Reach
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import (
    is_installed,
    is_toolchain,
    is_users,
    package_of,
    portable_name,
    registered_name,
    scope_of,
)
from graphpickle.cache.keys import dependencies
from graphpickle.cache.keys.mentions import Mention, mentions
from graphpickle.cache.keys.observer import Observer

_READS_OWN_GLOBALS = frozenset({"globals", "eval", "exec"})
_READS_ANY_GLOBALS = frozenset({"__globals__", "f_globals", "getmodule", "__import__"})
_UNSEEN_CALLS = {"ctypes": "calls native code through ctypes", "cffi": "calls native code through cffi"}


class GlobalsReader:
    def __init__(self, log: events.TraceLog, observer: Observer) -> None:
        self._log, self._observer = log, observer
        self._unimported: list[tuple[Mention, CodeType]] = []
        self._memoized: set[str] = set()
        for reach in list(observer.reaches.values()):
            self._observe_memos(reach)

    def observe(self, dependency: Dependency) -> None:
        self._observer(dependency)
        self._log.append(events.Observed(dependency))
        self._observe_memos(self._observer.reach_of(dependency))

    def starts(self, code: CodeType, scope: dict[str, Any]) -> None:
        module = registered_name(scope)
        if module and not _READS_OWN_GLOBALS.isdisjoint(code.co_names):
            self.holds(sys.modules[module])
        if not _READS_ANY_GLOBALS.isdisjoint(code.co_names):
            self._reads_any_module(code)
        for mention in mentions(code, scope.get("__package__"))[0]:
            if mention.module is not None:
                self._unimported.append((mention, code))
            elif module:
                self._follow(sys.modules[module], mention, code)
        self.after_import()

    def after_import(self, *, is_last: bool = False) -> None:
        """Follow the mentions that had to wait for an import statement to run."""
        waiting, self._unimported = self._unimported, []
        for mention, code in waiting:
            module = sys.modules.get(str(mention.module))
            if module is not None and (is_last or not _awaits_submodule(module, mention)):
                self._follow(module, mention, code)
            else:
                self._unimported.append((mention, code))

    def holds(self, module: ModuleType) -> None:
        """The code has a module as a value, so it may read anything in it."""
        if values.is_operator_namespace(module):
            self._log.append(events.HeldModule(module))
        elif name := registered_name(vars(module)):
            self.observe(dependencies.AllGlobals(portable_name(name)))

    def _follow(self, module: ModuleType, mention: Mention, code: CodeType) -> None:
        """Observe each step of a mention that leads out of a module."""
        for position, name in enumerate(mention.names):
            owner = registered_name(vars(module))
            if values.is_operator_namespace(module):
                if len(mention.names) == position + 1:  # The namespace is passed on.
                    self._log.append(events.Needs(dependencies.OperatorsIn(name)))
                return
            if owner is None:
                return  # What led to it has described all of it.
            if name in ("__dict__", "__getattribute__"):
                break
            value = scope_of(module).get(name)
            if package := next((found for found in _packages_of(owner, value) if found in _UNSEEN_CALLS), None):
                self._log.append(events.Refused(f"the traced code {_UNSEEN_CALLS[package]}"))
            if value is sys.modules:
                self._log.append(events.ReadImports())
                if mention.constant is None:
                    self._reads_any_module(code)
                elif found := sys.modules.get(str(mention.constant)):
                    self.holds(found)
                return
            if is_toolchain(owner):  # The tracers themselves change these while they work.
                self._log.append(events.Needs(dependencies.Global(owner, name)))
            else:
                self.observe(dependencies.Global(portable_name(owner), name))
            if not isinstance(value, ModuleType):
                return
            module = value
        self.holds(module)

    def _reads_any_module(self, code: CodeType) -> None:
        """An installed library can reach the user's module only by its name, and then holds it as a string."""
        if is_installed(code.co_filename):
            self._log.append(events.SearchedModules())
            return
        for module in list(sys.modules.values()):
            if isinstance(module, ModuleType) and is_users(module):
                self.holds(module)

    def _observe_memos(self, reach: Reach) -> None:
        for place in sorted(reach.memoized - self._memoized):
            self._memoized.add(place)
            self.observe(dependencies.RememberedAnswers.already(place))


def _packages_of(owner: str, value: object) -> list[str]:
    return [
        package_of(owner),
        package_of(getattr(value, "__module__", None) if isinstance(value, type) else type(value).__module__),
    ]


def _awaits_submodule(module: ModuleType, mention: Mention) -> bool:
    """Whether an import that has not run yet could still add a step of the mention to a package."""
    for name in mention.names:
        if name not in vars(module):
            return "__path__" in vars(module)
        module = vars(module)[name]
        if not isinstance(module, ModuleType):
            break
    return False
