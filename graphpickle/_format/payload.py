"""Bytes to checked tables, and tables to bytes."""

from collections.abc import Iterable
from typing import NamedTuple

from graphpickle._format import packing
from graphpickle._format.budget import BYTE, Budget, SaveBudget
from graphpickle._format.container import METADATA, STRUCTURE, Container, EncodedChunk, write_container
from graphpickle._format.documents import pay_for_unpacking
from graphpickle._format.files import Write
from graphpickle._format.schema import FEATURES
from graphpickle._format.sources import Source
from graphpickle._format.tables import Tables
from graphpickle._format.validate.payloads import pay_for_building, validate
from graphpickle.errors import InvalidPayloadError, LimitError, UnsupportedValueError
from graphpickle.options import Limits

_SYMBOLS_REMEDY = "Specialize the symbolic sizes that have the longest expressions."
_REMEDIES = {
    "max_decompressed_bytes": "Hold large arrays and bytes as tensors, or save the object in parts.",
    "max_depth": "Flatten its containers or its symbolic sizes.",
    "max_expression_size": _SYMBOLS_REMEDY,
    "max_exponent": _SYMBOLS_REMEDY,
}


class Payload(NamedTuple):
    container: Container
    tables: Tables
    has_metadata: bool


class Frames(NamedTuple):
    packed: dict[str, bytes]  # by kind
    features: set[str]
    least_bytes: int  # the size below which a load would find the payload too costly


def read_payload(source: Source, limits: Limits, *, meta: bool) -> Payload:
    """The validated tables, less what the root does not reach. No tensor data is read."""
    container, budget = Container(source), Budget(limits, source.size)
    tables = packing.unpack_structure(_paid_frame(container, STRUCTURE, budget), budget)
    has_metadata = meta or tables.needs_fake_values
    if has_metadata:
        packing.unpack_metadata(_paid_frame(container, METADATA, budget), tables, budget)
    skipped = container.frames.keys() - ({STRUCTURE, METADATA} if has_metadata else {STRUCTURE})
    for kind in () if source.is_remote else skipped:
        container.stored_frame(kind)  # damage is reported even in a frame that is skipped, unless that takes a download
    tables.keep_index()
    validate(tables, budget)
    return Payload(container, tables, has_metadata)


def _paid_frame(container: Container, kind: str, budget: Budget) -> bytes:
    container.check_frame_length(kind, budget.limits)
    budget.spend(container.frames[kind].length * BYTE)
    data = container.frame(kind, budget.limits)
    pay_for_unpacking(data, budget)
    return data


def make_frames(tables: Tables) -> Frames:
    """Refuses tables that a load would refuse at the default limits."""
    packed = {STRUCTURE: packing.pack_structure(tables), METADATA: packing.pack_metadata(tables)}
    try:
        return described_frames(packed, tables, Limits())
    except LimitError as error:
        raise UnsupportedValueError(
            f"a load would need {error.needed:,} where the limit {error.limit} is {error.allowed:,}",
            remedy=_REMEDIES.get(error.limit, "Save it in parts."),
        ) from None
    except InvalidPayloadError as error:
        raise UnsupportedValueError(f"a load would find that {error.problem}", remedy=_SYMBOLS_REMEDY) from None


def described_frames(packed: dict[str, bytes], tables: Tables, limits: Limits) -> Frames:
    return Frames(
        packed,
        {FEATURES[tag] for tag in tables.by_tag().keys() & FEATURES.keys()},
        _least_bytes(packed, tables, limits),
    )


def _least_bytes(packed: dict[str, bytes], tables: Tables, limits: Limits) -> int:
    """Spends what read_payload will, in the same order."""
    budget = SaveBudget(limits)
    budget.limits.enforce("max_decompressed_bytes", len(packed[STRUCTURE]) + len(packed[METADATA]))
    for kind in (STRUCTURE, METADATA):
        budget.spend(len(packed[kind]) * BYTE)
        pay_for_unpacking(packed[kind], budget)
        budget.allow_nodes(sum(len(graph.names) for graph in tables.graphs) if kind == STRUCTURE else 0)
    packing.pay_for_columns(tables, budget)
    pay_for_building(tables, budget)
    return budget.payload_bytes


def write_payload(write: Write, frames: Frames, chunks: Iterable[EncodedChunk], torch_version: str, level: int) -> int:
    return write_container(write, torch_version, frames.packed, level, chunks, frames.features, frames.least_bytes)
