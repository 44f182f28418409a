"""Checking at every call what nearly all layers of a large model have in common, without a guard for each.

Such guards would be most of the model's guard tree. What a layer's `__dict__` holds needs a new look only when the dict
has a new version, which the tree reports. Until then it has the same hook tables, and one `any` looks into all of them.
"""

from collections.abc import Callable
from operator import is_
from typing import Any

LEAST_TABLES = 200
"""Below this, the plain steps are as quick. They also serve better where many layers share one frame."""

Table = dict[int, Any]


class Layer:
    """What is required of one layer's `__dict__`."""

    def __init__(self, source: str, all_tables: list[Table]) -> None:
        self.source = source
        self.absent: set[object] = set()
        self.plain_dicts: set[str] = set()
        self._tables: dict[str, Table] = {}
        self._all_tables = all_tables

    def require_no_hooks(self, name: str, table: Table) -> None:
        if name not in self._tables:
            self._tables[name] = table
            self._all_tables.append(table)

    def accepts(self, fields: dict[str, Any]) -> bool:
        if any(map(fields.get, self._tables)) or not fields.keys().isdisjoint(self.absent):
            return False
        return all(type(fields.get(name)) is dict for name in self.plain_dicts)

    def has_its_tables(self, fields: dict[str, Any]) -> bool:
        return all(map(is_, map(fields.get, self._tables), self._tables.values()))


class Layers:
    def __init__(self, names: dict[str, Any]) -> None:
        """`names` are all that a source may use besides `L`."""
        self.by_source: dict[str, Layer] = {}
        self._names = names
        self._tables: list[Table] = []
        self._changed: set[Layer] = set()
        self._replaced: set[Layer] = set()
        """Layers that have had other tables. They are always checked: the tree may hold another layer's version."""
        self._readers: dict[Layer, Callable[[Any], Any]] = {}

    def add(self, source: str) -> Callable[[object], bool]:
        """Take the source of a layer's `__dict__`, and return what the tree must call for each new version of it."""
        layer = self.by_source[source] = Layer(source, self._tables)
        changed = self._changed

        def note_change(_field: object) -> bool:
            changed.add(layer)
            return True

        return note_change

    def __call__(self, local_values: dict[str, Any]) -> bool:
        # A table that is filled may belong to a layer that has since been replaced.
        for layer in self.by_source.values() if any(self._tables) else list(self._changed):
            fields = self._fields(layer, local_values)
            if not layer.accepts(fields):
                return False
            if not layer.has_its_tables(fields):
                self._replaced.add(layer)
            elif layer not in self._replaced:
                self._changed.discard(layer)
        return True

    def _fields(self, layer: Layer, local_values: dict[str, Any]) -> dict[str, Any]:
        if layer not in self._readers:
            self._readers[layer] = eval(f"lambda L: {layer.source}", self._names)
        return self._readers[layer](local_values)
