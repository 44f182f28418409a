"""Tables to frames and back. What is unpacked has the shape and the types that tables.py declares."""

import functools
import operator
import struct
import types
import typing
from typing import Any

import numpy as np

from graphpickle._format.budget import BYTE, MICROSECOND, Budget
from graphpickle._format.documents import pack, unpack
from graphpickle._format.tables import COLUMN_TABLES, ROW_TABLES, Call, Graph, ModuleMetadata, NodeMetadata, Tables
from graphpickle.errors import InvalidPayloadError

Types = tuple[type, ...]

_COLUMN = 10 * MICROSECOND
_COLUMN_ITEM = 40 * BYTE
_NONE = type(None)
_GRAPH_FIELDS = ((tuple,), (bytes,), (bytes,), (int, _NONE), (bool,))
_NODE_METADATA_FIELDS = ((tuple,), (bytes,), (dict,))
_EXTERNAL_FIELDS = ((str,), (int, _NONE))


def pack_column(column: list[int]) -> bytes:
    """Differences between neighbours, with like bytes together: repeated layers become repeated bytes."""
    steps = np.frombuffer(struct.pack(f"<{len(column)}i", *column), "<i4").copy()  # twice as fast as np.array
    steps[1:] -= steps[:-1].copy()
    zigzag = (steps << 1) ^ (steps >> 31)  # keeps the high bytes of small negative steps zero
    return zigzag.view(np.uint8).reshape(-1, 4).T.tobytes()


def unpack_column(data: object, budget: Budget) -> list[int]:
    if type(data) is not bytes or len(data) % 4:
        raise InvalidPayloadError("a column is malformed")
    budget.spend(_COLUMN + len(data) // 4 * _COLUMN_ITEM)
    zigzag = np.frombuffer(data, np.uint8).reshape(4, -1).T.copy().view("<u4").ravel()
    steps = (zigzag >> 1).view("<i4") ^ -(zigzag & 1).view("<i4")
    return steps.cumsum(dtype="<i4").tolist()


def pack_structure(tables: Tables) -> bytes:
    document = _shared_tables(tables, metadata=False)
    document["root"] = tables.root
    document["calls"] = tables.calls
    document["graphs"] = [
        (g.names, pack_column(g.calls), pack_column(g.inputs), g.codegen, g.prints_public_names) for g in tables.graphs
    ]
    document["externals"] = tables.externals
    document["needs_fake_values"] = tables.needs_fake_values
    return pack(document)


def unpack_structure(data: bytes, budget: Budget) -> Tables:
    document = document_of(data, "root", "needs_fake_values", "calls", "graphs", "externals")
    tables = Tables(root=document["root"], needs_fake_values=bool(document["needs_fake_values"]))
    graphs = checked_rows(document["graphs"], _GRAPH_FIELDS, "graphs")
    # Only names that differ can become nodes.
    budget.allow_nodes(sum(len(set(checked_items(names, (str,), "node names"))) for names, *_ in graphs))
    tables.graphs = [
        Graph(list(names), unpack_column(calls, budget), unpack_column(inputs, budget), codegen, public)
        for names, calls, inputs, codegen, public in graphs
    ]
    _extend_shared_tables(tables, document, budget)
    tables.calls = _named_rows(document["calls"], Call, "calls")
    if document["externals"] is not None:
        tables.externals = list(checked_rows(document["externals"], _EXTERNAL_FIELDS, "externals"))
    tables.end_structure()
    return tables


def pack_metadata(tables: Tables) -> bytes:
    document = _shared_tables(tables, metadata=True)
    document["nodes"] = [
        (m.key_sets, pack_column(m.node_key_sets), {key: pack_column(column) for key, column in m.columns.items()})
        for m in tables.node_metadata
    ]
    document["modules"] = tables.module_metadata
    return pack(document)


def unpack_metadata(data: bytes, tables: Tables, budget: Budget) -> None:
    document = document_of(data, "nodes", "modules")
    _extend_shared_tables(tables, document, budget)
    for key_sets, chosen, columns in checked_rows(document["nodes"], _NODE_METADATA_FIELDS, "metadata"):
        for keys in (*key_sets, tuple(columns)):
            checked_items(keys, (str,), "metadata keys")
        unpacked = {key: unpack_column(column, budget) for key, column in columns.items()}
        tables.node_metadata.append(NodeMetadata(list(key_sets), unpack_column(chosen, budget), unpacked))
    tables.module_metadata = _named_rows(document["modules"], ModuleMetadata, "modules' metadata")


def pay_for_columns(tables: Tables, budget: Budget) -> None:
    """What unpacking the columns of these tables will spend."""
    columns = [getattr(tables, name) for name in COLUMN_TABLES]
    for graph in tables.graphs:
        columns += graph.calls, graph.inputs
    for metadata in tables.node_metadata:
        columns += metadata.node_key_sets, *metadata.columns.values()
    # A column of the shared tables may lie in both frames.
    budget.spend(sum(map(len, columns)) * _COLUMN_ITEM + (len(columns) + len(COLUMN_TABLES)) * _COLUMN)


def _shared_tables(tables: Tables, *, metadata: bool) -> dict[str, object]:
    document: dict[str, object] = {}
    for name, length in tables.structure_lengths.items():
        rows = getattr(tables, name)[length:] if metadata else getattr(tables, name)[:length]
        if rows:
            document[name] = pack_column(rows) if name in COLUMN_TABLES else rows
    return document


def _extend_shared_tables(tables: Tables, document: dict[str, Any], budget: Budget) -> None:
    for name, row_type in ROW_TABLES.items():
        if name in document:
            rows = _named_rows(document[name], row_type, name) if row_type else _tagged_rows(document[name], name)
            getattr(tables, name).extend(rows)
    for name in COLUMN_TABLES:
        if name in document:
            getattr(tables, name).extend(unpack_column(document[name], budget))


def document_of(data: bytes, *required: str) -> dict[str, Any]:
    document = unpack(data)
    if type(document) is not dict or not all(key in document for key in required):
        raise InvalidPayloadError(f"a frame or the header is no map with the keys {list(required)}")
    return document


def checked_items(items: object, allowed: Types, what: str) -> tuple[Any, ...]:
    if type(items) is not tuple or not set(map(type, items)).issubset(allowed):
        raise InvalidPayloadError(f"the {what} are malformed")
    return items


def checked_rows(rows: object, fields: tuple[Types, ...], what: str) -> tuple[Any, ...]:
    """Rows of one length. `fields` has the types that are allowed in each position."""
    rows = checked_items(rows, (tuple,), what)
    if not set(map(len, rows)) <= {len(fields)}:
        raise InvalidPayloadError(f"the {what} are malformed")
    for column, allowed in zip(zip(*rows, strict=True), fields, strict=False):
        checked_items(column, allowed, what)
    return rows


def _named_rows(rows: object, row_type: Any, what: str) -> list[Any]:
    return list(map(row_type._make, checked_rows(rows, _field_types(row_type), what)))


def _tagged_rows(rows: object, what: str) -> tuple[Any, ...]:
    rows = checked_items(rows, (tuple,), what)
    if not all(rows):
        raise InvalidPayloadError(f"one of the {what} is empty")
    checked_items(tuple(map(operator.itemgetter(0), rows)), (str,), f"tags of the {what}")
    return rows


@functools.cache
def _field_types(row_type: type) -> tuple[Types, ...]:
    """From the annotations of a NamedTuple. The items of a tuple are left to the validator."""
    return tuple(
        typing.get_args(hint) if isinstance(hint, types.UnionType) else (typing.get_origin(hint) or hint,)
        for hint in row_type.__annotations__.values()
    )
