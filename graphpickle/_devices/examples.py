"""What the metadata tables recorded of each node's value. They are read even when the caller asked for no metadata."""

import dataclasses

from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle._format.tables import Layout, Tables

EXAMPLE_KEYS = ("val", "example_value")


@dataclasses.dataclass(frozen=True)
class Example:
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


Recorded = Example | tuple[Example | None, ...] | None
"""Of one node: its tensor, or its several results. None stands for anything else, and for what was not saved."""


class Examples:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._devices = [kind.device for kind in tables.storage_kinds]  # a copy: the tables are about to be moved
        self._operands: dict[int, list[Operand]] = {}

    def at(self, graph: int, position: int) -> Recorded:
        if graph not in self._operands:
            self._operands[graph] = self._column(graph)
        operands = self._operands[graph]
        if not operands:
            return None
        operand = operands[position]
        view = self._tables.view(operand)
        if isinstance(view, schema.Tuple | schema.List | schema.FixedList | schema.NamedTupleValue):
            return tuple(map(self._example, view.items))
        return self._example(operand)

    def _column(self, graph: int) -> list[Operand]:
        """The example of each node. A column of the metadata has an operand only for the nodes that have its key."""
        if not self._tables.node_metadata:
            return []
        metadata = self._tables.node_metadata[graph]
        columns = {key: iter(metadata.columns[key]) for key in EXAMPLE_KEYS if key in metadata.columns}
        example_keys = [[key for key in key_set if key in columns] for key_set in metadata.key_sets]
        operands: list[Operand] = []
        for key_set in metadata.node_key_sets:
            own = [next(columns[key]) for key in example_keys[key_set]]
            operands.append(own[-1] if own else None)
        return operands

    def _example(self, operand: Operand) -> Example | None:
        tables = self._tables
        if not isinstance(operand, int) or tables.tag(operand) != "tensor":
            return None
        layout = tables.tensor_layout(operand)
        device = self._devices[tables.storages[tables.tensor_storages[~operand]]]
        return Example(device, layout.dtype, layout.shape, layout.stride, layout.offset, self._order(layout))

    def _order(self, layout: Layout) -> tuple[int, ...] | None:
        steps = []
        for extent in layout.stride:
            step = extent if extent >= 0 else self._tables.symbolic_numbers[~extent].hint
            if step is None:
                return None
            steps.append(step)
        return tuple(sorted(range(len(steps)), key=lambda dim: -steps[dim]))


def flattened(recorded: Recorded) -> list[Example]:
    items = [recorded] if isinstance(recorded, Example) else recorded or ()
    return [item for item in items if item is not None]
