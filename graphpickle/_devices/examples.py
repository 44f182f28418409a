"""What the metadata tables recorded of each node's value. They are read even when the caller asked for no metadata."""

from typing import Any, NamedTuple

from graphpickle._format.tables import Layout, Operand, Tables

EXAMPLE_KEYS = ("val", "example_value")


class Example(NamedTuple):
    """A tensor as it was saved. A negative size stands for a symbol, and is equal wherever the symbol is."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    order: tuple[int, ...] | None  # the dimensions, outermost in memory first; None if a stride is unknown

    @property
    def is_contiguous(self) -> bool:
        order = [dim for dim in self.order or () if self.shape[dim] != 1]
        return order == sorted(order)


class Examples:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._devices = [kind.device for kind in tables.storage_kinds]  # a copy: the tables are about to be moved
        self._operands: dict[int, list[Operand]] = {}

    def at(self, graph: int, position: int) -> Any:
        """An Example, a tuple of them, or None."""
        if graph not in self._operands:
            self._operands[graph] = self._column(graph)
        operands = self._operands[graph]
        return self._example(operands[position], nested=False) if operands else None

    def _column(self, graph: int) -> list[Operand]:
        if not self._tables.node_metadata:
            return []
        metadata = self._tables.node_metadata[graph]
        columns = {key: iter(metadata.columns[key]) for key in EXAMPLE_KEYS if key in metadata.columns}
        keys = [[key for key in key_set if key in columns] for key_set in metadata.key_sets]
        return [[None, *(next(columns[key]) for key in keys[chosen])][-1] for chosen in metadata.node_key_sets]

    def _example(self, operand: Operand, *, nested: bool) -> Any:
        tables = self._tables
        tag, items = tables.tag(operand), tables.items(operand)
        if tag in ("tuple", "list", "fixed_list", "named_tuple") and not nested:
            return tuple(self._example(item, nested=True) for item in items[tag == "named_tuple" :])
        if tag != "tensor":
            return None
        tensor = ~operand  # type: ignore[operator]
        layout = tables.layouts[tables.tensor_layouts[tensor]]
        return Example(self._devices[tables.storages[tables.tensor_storages[tensor]]], *layout[:4], self._order(layout))

    def _order(self, layout: Layout) -> tuple[int, ...] | None:
        steps: list[Any] = [step if step >= 0 else self._tables.symbolic_numbers[~step].hint for step in layout.stride]
        return None if None in steps else tuple(sorted(range(len(steps)), key=lambda dim: -steps[dim]))


def flattened(example: Any) -> list[Example]:
    items = [example] if isinstance(example, Example) else example or ()
    return [item for item in items if item is not None]
