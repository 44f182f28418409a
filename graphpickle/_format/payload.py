"""Bytes to checked tables, and tables to bytes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from graphpickle._format import packing
from graphpickle._format.container import METADATA, STRUCTURE, Container, EncodedChunk, write_container
from graphpickle._format.sources import Source
from graphpickle._format.tables import Tables
from graphpickle._format.validate.payloads import validate
from graphpickle.errors import GraphPickleError, InvalidPayloadError
from graphpickle.options import Limits


class Payload(NamedTuple):
    container: Container
    tables: Tables
    has_metadata: bool


class CallbackError(BaseException):
    """Carries an error of the caller's own callback past the handlers that would blame the payload or the file."""


@contextlib.contextmanager
def malformed_as_invalid() -> Iterator[None]:
    """A field of the wrong type trips the code that reads it. That is the payload's fault, and is reported so."""
    try:
        yield
    except (GraphPickleError, OSError, Warning):
        raise
    except Exception as error:
        raise InvalidPayloadError(
            f"its tables cannot be used ({type(error).__name__}: {str(error)[:300]!r})"
        ) from error


def read_payload(source: Source, limits: Limits, *, meta: bool) -> Payload:
    """The validated tables. No tensor data is read."""
    with malformed_as_invalid():
        container = Container(source)
        tables = packing.unpack_structure(container.frame(STRUCTURE, limits))
        has_metadata = meta or bool(tables.needs_fake_values)
        if has_metadata:
            packing.unpack_metadata(container.frame(METADATA, limits), tables)
        for kind in container.frames.keys() - ({STRUCTURE, METADATA} if has_metadata else {STRUCTURE}):
            container.stored_frame(kind)  # damage is reported even in a frame that is skipped
        validate(tables, limits)
    return Payload(container, tables, has_metadata)


def write_payload(
    write: Callable[[bytes | memoryview], object],
    tables: Tables,
    chunks: Iterable[EncodedChunk],
    torch_version: str,
    level: int,
) -> None:
    frames = {STRUCTURE: packing.pack_structure(tables), METADATA: packing.pack_metadata(tables)}
    write_container(write, torch_version, frames, level, chunks)
