"""Checking at every call that a large model still has no hooks, without taking a step to each of its tables.

torch.compile does not check these at all, and they are half of all the steps in a model's tree of guards. Here one
`any` looks into all of them. That holds while each module still has the tables that it had, so the tree tells this
object of every module whose `__dict__` has another version. Dynamo's own guards rely on those versions too.
"""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple

from graphpickle.cache.compile.paths import Paths

LEAST_TABLES = 200
"""Below this, the plain steps are as quick. They also serve better where many layers share one frame."""


class _Module(NamedTuple):
    path: str
    """That of its `__dict__`."""
    names: list[str]
    tables: list[dict[int, Any]]


class EmptyHooks:
    def __init__(self, paths: Paths, names_by_path: dict[str, list[str]]) -> None:
        self._names = paths.names
        self._modules = [
            _Module(path, names, [paths.value(path)[name] for name in names]) for path, names in names_by_path.items()
        ]
        self._tables = [table for module in self._modules for table in module.tables]
        self._changed: set[int] = set()
        self._replaced: set[int] = set()
        """Places that have held other tables. The version that the tree remembers may be that of another module."""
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
            self._readers[position] = eval(f"lambda L: {self._modules[position].path}", self._names)
        return self._readers[position](local_values)
