"""Checking at every call that a large model still has no hooks, without a guard for each of its hook tables.

Such guards would be half of the model's guard tree. Here one `any` looks into all the tables. That is enough while each
module still has the same table objects, so the tree reports every module whose `__dict__` has a new version.
"""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

from graphpickle._compiler.dynamo.sources import Sources

LEAST_TABLES = 200
"""Below this, the plain steps are as quick. They also serve better where many layers share one frame."""


class _Module(NamedTuple):
    source: str
    """The source of the module's `__dict__`."""
    names: list[str]
    tables: list[dict[int, Any]]


class EmptyHooks:
    def __init__(self, sources: Sources, names_by_source: dict[str, list[str]]) -> None:
        self._names = sources.names
        self._modules = [
            _Module(source, names, [sources.value(source)[name] for name in names])
            for source, names in names_by_source.items()
        ]
        self._tables = [table for module in self._modules for table in module.tables]
        self._changed: set[int] = set()
        self._replaced: set[int] = set()
        """Modules that have had other tables. They are always checked: the tree may hold another module's version."""
        self._readers: dict[int, Callable[[Any], Any]] = {}

    def listener(self, position: int) -> Callable[[object], bool]:
        changed = self._changed

        def note_change(_table: object) -> bool:
            changed.add(position)
            return True

        return note_change

    def __call__(self, local_values: dict[str, Any]) -> bool:
        # A table that is filled may belong to a module that has since been replaced.
        suspects = range(len(self._modules)) if any(self._tables) else list(self._changed)
        for position in suspects:
            module = self._modules[position]
            tables = list(map(self._fields(position, local_values).get, module.names))
            if any(tables):
                return False
            if not all(map(is_, tables, module.tables)):
                self._replaced.add(position)
            elif position not in self._replaced:
                self._changed.discard(position)
        return True

    def _fields(self, position: int, local_values: dict[str, Any]) -> dict[str, Any]:
        if position not in self._readers:
            self._readers[position] = eval(f"lambda L: {self._modules[position].source}", self._names)
        return self._readers[position](local_values)
