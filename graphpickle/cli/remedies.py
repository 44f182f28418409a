"""Errors in a line or two, whose remedies name the command's flags instead of Python arguments."""

import contextlib
import shlex
from collections.abc import Iterator

from graphpickle.errors import (
    Argument,
    GraphPickleError,
    GraphPickleWarning,
    InPython,
    MissingNameError,
    PayloadError,
    Phrase,
    StateDictError,
    UsageError,
)
from graphpickle.switches import is_on

_MOST_LISTED = 3
_FLAGS = {
    "compression_level": "--level",
    "device": "--device",
    "ignore_keys": "--ignore-key",
    "limits": "--limit",
    "on_miss": "--on-miss",
    "state_dict": "--weights",
    "target": "--target",
    "trusted": "--trust",
}
_SWITCHES = {
    Argument("fake", True): "--fake",
    Argument("meta", False): "--no-meta",
    Argument("native", True): "--native",
    Argument("plain_containers", True): "--plain-containers",
    Argument("strict", False): "--inexact",
    Argument("trust", True): "--trust",
    Argument("trust_pt2", True): "--trust-pt2",
    Argument("verify", True): "--verify",
}


def is_debugging() -> bool:
    """Whether to show tracebacks and whole lists. A doubtful setting counts as on, so as not to hide another error."""
    try:
        return is_on("GRAPHPICKLE_DEBUG")
    except UsageError:
        return True


@contextlib.contextmanager
def about(name: str) -> Iterator[None]:
    """Errors that do not name their file will."""
    try:
        yield
    except (PayloadError, MissingNameError) as error:
        vars(error).setdefault("file_name", name)
        raise


def explain(error: Exception) -> list[str]:
    """The lines to print for an error or a warning."""
    if isinstance(error, GraphPickleError):
        first, *rest = _condensed(with_flags(_message(error)).split("\n"))
        return [f"{vars(error)['file_name']}: {first}" if "file_name" in vars(error) else first, *rest]
    if isinstance(error, GraphPickleWarning):
        return _condensed(with_flags(error.args[0]).split("\n"))
    if isinstance(error, MemoryError):
        return ["out of memory. Close other programs, or leave the weights out with --fake."]
    if isinstance(error, OSError):
        return [f"{error}. Check the files, and where the output goes."]
    return [first_line(error), "Set GRAPHPICKLE_DEBUG=1 to see where this came from."]


def with_flags(text: str) -> str:
    return text.worded(_as_flags) if isinstance(text, Phrase) else text


def first_line(error: BaseException) -> str:
    """For the errors of other libraries, which can run to pages."""
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line[:300]}"


def _message(error: GraphPickleError) -> str:
    details, remedy = error.details, _remedy(error)
    # It lists its details on one line.
    if isinstance(error, StateDictError) and not is_debugging():
        details = _shortened(details)
    return error.message(details, remedy)


def _condensed(lines: list[str]) -> list[str]:
    """A heading, indented details and a remedy become two lines."""
    details = [line.strip() for line in lines[1:] if line.startswith(" ")]
    if not details or is_debugging():
        return lines
    return [f"{lines[0]} {'; '.join(_shortened(details))}.", *(line for line in lines[1:] if not line.startswith(" "))]


def _shortened(details: list[str]) -> list[str]:
    more = len(details) - _MOST_LISTED
    return [*details[:_MOST_LISTED], f"and {more} more"] if more > 0 else details


def _remedy(error: GraphPickleError) -> str:
    """Where the command has a better one than the library's."""
    if isinstance(error, StateDictError) and error.details and "ignore_keys" not in error.remedy:
        return "Pass the weights that belong to this model."
    if isinstance(error, MissingNameError):
        is_container = Argument("plain_containers", True) in getattr(error.remedy, "parts", ())
        return (
            "Install what is missing or add its folder to PYTHONPATH, and pass --trust PACKAGE "
            "if it registers an operator, or load with the torch that saved it."
        ) + (" For an input or output class, --plain-containers will do." if is_container else "")
    return error.remedy


def _as_flags(part: Argument | InPython) -> str:
    if isinstance(part, InPython):
        return ""
    if isinstance(part.value, bool) and part in _SWITCHES:
        return _SWITCHES[part]
    flag, value = _FLAGS.get(part.name), part.value
    if flag is None:
        return str(part)
    if value is ...:
        return flag
    if isinstance(value, dict):
        values = [f"{key}={'N' if part.name == 'limits' else item}" for key, item in value.items()]
    else:
        values = list(map(str, value)) if isinstance(value, list) else [str(value)]
    return " ".join(f"{flag} {shlex.quote(text)}" for text in values)
