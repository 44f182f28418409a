"""Tables to msgpack and back."""

from typing import Any

import msgpack
import numpy as np

from graphpickle._format.tables import COLUMN_TABLES, ROW_TABLES, Call, Graph, ModuleMetadata, NodeMetadata, Tables


def pack(document: object) -> bytes:
    # A Python string may hold lone surrogates, as file names in stack traces do.
    return msgpack.packb(document, unicode_errors="surrogatepass")


def unpack(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def pack_column(column: list[int]) -> bytes:
    """Differences between neighbours, with like bytes together: repeated layers become repeated bytes."""
    steps = np.array(column, dtype="<i4")
    steps[1:] -= steps[:-1].copy()
    zigzag = (steps << 1) ^ (steps >> 31)  # keeps the high bytes of small negative steps zero
    return zigzag.view(np.uint8).reshape(-1, 4).T.tobytes()


def unpack_column(data: bytes) -> list[int]:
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


def unpack_structure(data: bytes) -> Tables:
    document = unpack(data)
    tables = Tables(root=document["root"], needs_fake_values=document["needs_fake_values"])
    _extend_shared_tables(tables, document)
    tables.calls = list(map(Call._make, document["calls"]))
    tables.graphs = [
        Graph(list(names), unpack_column(calls), unpack_column(inputs), codegen, public)
        for names, calls, inputs, codegen, public in document["graphs"]
    ]
    tables.externals = None if document["externals"] is None else list(document["externals"])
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


def unpack_metadata(data: bytes, tables: Tables) -> None:
    document = unpack(data)
    _extend_shared_tables(tables, document)
    tables.node_metadata = [
        NodeMetadata(list(key_sets), unpack_column(chosen), {key: unpack_column(c) for key, c in columns.items()})
        for key_sets, chosen, columns in document["nodes"]
    ]
    tables.module_metadata = list(map(ModuleMetadata._make, document["modules"]))


def _shared_tables(tables: Tables, *, metadata: bool) -> dict[str, Any]:
    document = {}
    for name, length in tables.structure_lengths.items():
        rows = getattr(tables, name)[length:] if metadata else getattr(tables, name)[:length]
        if rows:
            document[name] = pack_column(rows) if name in COLUMN_TABLES else rows
    return document


def _extend_shared_tables(tables: Tables, document: dict[str, Any]) -> None:
    for name, row_type in ROW_TABLES.items():
        rows = document.get(name, ())
        getattr(tables, name).extend(map(row_type._make, rows) if row_type else rows)
    for name in COLUMN_TABLES:
        if name in document:
            getattr(tables, name).extend(unpack_column(document[name]))
