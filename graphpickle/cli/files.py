"""The files that a command is given. `-` is standard input or output."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from graphpickle._format.files import atomic_write, clean_path, file_errors
from graphpickle._format.redaction import without_secrets
from graphpickle._format.urls import RemoteFile, as_url
from graphpickle.cli.remedies import about
from graphpickle.errors import UsageError


@contextlib.contextmanager
def open_input(name: str) -> Iterator[BinaryIO]:
    """A file that can be read more than once, even if it comes through a pipe."""
    if url := as_url(name):
        with RemoteFile(url) as remote, about(remote.name):
            yield remote  # type: ignore[misc]
        return
    with contextlib.ExitStack() as stack:
        with file_errors("read", name):
            file = sys.stdin.buffer if name == "-" else stack.enter_context(open(clean_path(name), "rb"))
            if name == "-" or not file.seekable():
                file = io.BytesIO(file.read())
        with about(name):
            yield file


@contextlib.contextmanager
def open_output(name: str) -> Iterator[BinaryIO]:
    if name != "-":
        with atomic_write(name) as file:
            yield file
        return
    with file_errors("write", "standard output"):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()


def is_stream(name: str) -> bool:
    return name == "-" or (not as_url(name) and clean_path(name).is_fifo())


def is_same_file(first: str, second: str) -> bool:
    if as_url(first) or as_url(second):
        return as_url(first) == as_url(second)
    try:
        return "-" not in (first, second) and os.path.samefile(clean_path(first), clean_path(second))
    except OSError:
        return False


def require_other_file(output: str, kept: str | None) -> None:
    if kept is not None and is_same_file(output, kept):
        raise UsageError(
            f"writing {output!r} would destroy what it now holds", remedy="Name another file for the output."
        )


def require_other_weights(output: str, weights: str | None) -> None:
    """Nor may the output be one of the shards in a folder, or beside an index."""
    require_other_file(output, weights)
    if weights is not None and not as_url(weights):
        path = clean_path(weights)
        folder = path.parent if ending(weights) == "json" else path
        for kept in (*folder.glob("*.safetensors"), *folder.glob("*.json")) if folder.is_dir() else ():
            require_other_file(output, str(kept))


def ending(name: str) -> str:
    return os.path.splitext(without_secrets(name).strip())[1].lower().removeprefix(".")


def output_format(name: str, chosen: str | None, formats: Sequence[str]) -> str:
    found = chosen or ending(name)
    if found not in formats:
        endings = ", ".join(f".{known}" for known in formats)
        raise UsageError(
            f"the name {name!r} does not say which format to write", remedy=f"End it in {endings}, or pass --to."
        )
    if name == "-" and sys.stdout.isatty():
        raise UsageError("standard output is a terminal", remedy="Name a file, or redirect it.")
    return found
