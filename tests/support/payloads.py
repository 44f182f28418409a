"""Opening a payload's tables, changing them, and sealing them again with checksums that hold."""

from graphpickle._format import packing
from graphpickle._format.container import METADATA, STRUCTURE, Container, EncodedChunk, checksum, write_container
from graphpickle._format.documents import pack, unpack
from graphpickle._format.payload import read_payload
from graphpickle._format.sources import Source
from graphpickle.options import Limits


def tables_of(payload):
    return read_payload(Source(payload), Limits(), meta=True).tables


def documents_of(payload):
    """The two frames as nested lists and dicts, free to be changed."""
    container = Container(Source(payload))
    return {kind: as_lists(unpack(container.frame(kind, Limits()))) for kind in (STRUCTURE, METADATA)}


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return [as_lists(item) for item in value] if isinstance(value, tuple) else value


def sealed(payload, frames, change_chunk=bytes):
    """The payload's tensor data under these frames, which are bytes or documents."""
    container, parts = Container(Source(payload)), []
    stored = [(c.codec, change_chunk(payload[c.offset : c.offset + c.length])) for c in container.chunks()]
    chunks = [EncodedChunk(codec, [data], checksum(data)) for codec, data in stored]
    packed = {kind: frame if isinstance(frame, bytes) else pack(frame) for kind, frame in frames.items()}
    write_container(parts.append, container.torch_version, packed, 1, chunks)
    return b"".join(parts)


def with_tables_changed(payload, change):
    """`change(tables)` may replace rows and entries. What it appends goes into the metadata frame."""
    tables = tables_of(payload)
    change(tables)
    return sealed(payload, {STRUCTURE: packing.pack_structure(tables), METADATA: packing.pack_metadata(tables)})


def with_text_replaced(payload, old, new):
    """Every string equal to `old` becomes `new`, wherever it stands."""
    found = []

    def replace(value):
        if isinstance(value, dict):
            return {replace(key): replace(item) for key, item in value.items()}
        if isinstance(value, list):
            return [replace(item) for item in value]
        found.append(value == old)
        return new if found[-1] else value

    frames = replace(documents_of(payload))
    assert any(found), f"{old!r} is not in the payload"
    return sealed(payload, frames)


def with_entry_replaced(payload, old, new):
    def change(tables):
        tables.values[tables.values.index(old)] = new

    return with_tables_changed(payload, change)
