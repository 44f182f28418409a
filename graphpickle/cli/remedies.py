"""Errors in a line or two, whose remedies name the command's flags instead of Python arguments."""

import ast
import contextlib
import os
import re
import shlex
from collections.abc import Iterator

from graphpickle.errors import (
    ConversionError,
    GraphPickleError,
    GraphPickleWarning,
    MissingNameError,
    PayloadError,
    StateDictError,
)

_MOST_LISTED = 3
_FLAGS = {
    r"limits=Limits\((\w+)=\.\.\.\)": r"--limit \1=N",
    r"""device=["']([\w:]+)["']""": r"--device \1",
    r"call graphpickle\.register_fake_npu\(\) first, and ": "",
    r"Pass the model's state_dict=, or fake=True": "Pass the weights that belong to this model",
    r"\bstate_dict=(?= )": "--weights",
    r"\bfake=True": "--fake",
    r"\bmeta=False": "--no-meta",
    r"\bstrict=False": "--inexact",
    r"\btrusted= got (.*)\. It takes functions.*": r"--trust got \1. Pass a name that `inspect` lists, or its package.",
    r"\bdevice=": "--device ",
    r"\bcompression_level=": "--level ",
    r"Pass secret= or set": "Set",
    r"use torch\.export\.load, then save the result with graphpickle": "run `graphpickle convert FILE.pt2 FILE.gpk`",
    r"Import or install the package that provides what is missing": (
        "Install what is missing or add its folder to PYTHONPATH, and pass --trust PACKAGE if it registers an operator"
    ),
}


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    """Errors that do not name their file will."""
    try:
        yield
    except (PayloadError, MissingNameError) as error:
        vars(error).setdefault("file_name", name)
        raise


def explain(error: Exception) -> list[str]:
    if isinstance(error, MemoryError):
        return ["out of memory. Close other programs, or leave the weights out with --fake."]
    if isinstance(error, OSError) and not isinstance(error, GraphPickleError):
        return [f"{error}. Check the files, and where the output goes."]
    if not isinstance(error, GraphPickleError | GraphPickleWarning):
        return [first_line(error), "Set GRAPHPICKLE_DEBUG=1 to see where this came from."]
    text = re.sub(r"\btrusted=(\[[^\]]*\])", _trust_flags, str(error))
    text = re.sub(r"\bdevice=\{([^}]*)\}", _device_flags, text)
    for pattern, flag in _FLAGS.items():
        text = re.sub(pattern, flag, text)
    if "file_name" in vars(error):
        text = f"{vars(error)['file_name']}: {text}"
    if isinstance(error, StateDictError) and not os.environ.get("GRAPHPICKLE_DEBUG"):
        problems, _, remedy = text.rpartition(". ")
        listed = problems.split("; ")
        text = f"{'; '.join(listed[:_MOST_LISTED])}{'; and more' * (len(listed) > _MOST_LISTED)}. {remedy}"
    return _condensed(text) if isinstance(error, ConversionError | GraphPickleWarning) else [text]


def first_line(error: BaseException) -> str:
    """For the errors of other libraries, which can run to pages."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _trust_flags(found: re.Match[str]) -> str:
    try:
        return " ".join(f"--trust {shlex.quote(name)}" for name in ast.literal_eval(found[1]))
    except (ValueError, SyntaxError, TypeError):  # the payload's own text, which only looks like the remedy
        return found[0]


def _device_flags(found: re.Match[str]) -> str:
    pairs = re.findall(r"""["']([\w:]+)["']: ["']([\w:]+)["']""", found[1])
    return " ".join(f"--device {source}={target}" for source, target in pairs) or found[0]


def _condensed(text: str) -> list[str]:
    """A heading, one problem to a line and a remedy become two lines."""
    heading, *rest = text.split("\n")
    if len(rest) < 2 or os.environ.get("GRAPHPICKLE_DEBUG"):
        return [heading, *rest]
    *problems, remedy = map(str.strip, rest)
    more = f"; and {len(problems) - _MOST_LISTED} more" if len(problems) > _MOST_LISTED else ""
    return [f"{heading} {'; '.join(problems[:_MOST_LISTED])}{more}.", remedy]
