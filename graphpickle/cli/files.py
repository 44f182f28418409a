"""The files that a command is given. `-` is standard input or output."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from graphpickle._format.files import atomic_write, clean_path, file_errors
from graphpickle.cli.remedies import about
from graphpickle.errors import UsageError


@contextlib.contextmanager
def open_input(name: str) -> Iterator[BinaryIO]:
    """A file that can be read more than once, even if it comes through a pipe."""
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


def is_same_file(first: str, second: str) -> bool:
    try:
        return "-" not in (first, second) and os.path.samefile(clean_path(first), clean_path(second))
    except OSError:
        return False


def require_other_file(output: str, kept: str | None) -> None:
    if kept is not None and is_same_file(output, kept):
        raise UsageError(
            f"writing {output!r} would destroy what it now holds", remedy="Name another file for the output."
        )


def ending(name: str) -> str:
    return os.path.splitext(name.strip())[1].lower().removeprefix(".")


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
