"""Every error and warning that graphpickle raises on purpose.

An error holds its `problem`, its `path` and its `remedy`, and its message is made from them. Text that mentions an
argument of a call is a Phrase, which keeps that mention apart, so that the command can name its own flag instead.
"""

from collections.abc import Callable, Iterable
from typing import ClassVar, NamedTuple

_MOST_KEYS = 50


class Argument(NamedTuple):
    """A mention of a keyword argument, and perhaps of a value for it."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        if self.value is ...:
            return f"{self.name}="
        if isinstance(self.value, dict) and self.name == "limits":
            return f"limits=Limits({', '.join(f'{name}=...' for name in self.value)})"
        if self.name == "device":
            return f"device={self.value!r}".replace("'", '"')
        return f"{self.name}={self.value!r}"


class InPython(NamedTuple):
    """Words that only a caller in Python can act on."""

    text: str

    def __str__(self) -> str:
        return self.text


class Phrase(str):
    """Text that remembers its parts. An f-string forgets them: combine phrases with Phrase(...) or Phrase.join."""

    parts: tuple[str | Argument | InPython, ...]

    def __new__(cls, *parts: str | Argument | InPython) -> "Phrase":
        phrase = super().__new__(cls, "".join(map(str, parts)))
        phrase.parts = tuple(leaf for part in parts for leaf in (part.parts if isinstance(part, Phrase) else [part]))
        return phrase

    def join(self, phrases: Iterable[str]) -> "Phrase":
        separated = [part for phrase in phrases for part in (self, phrase)]
        return Phrase(*separated[1:])

    def worded(self, word: Callable[[Argument | InPython], str]) -> str:
        """The text, with other words for the parts that are specific to Python."""
        return "".join(part if isinstance(part, str) else word(part) for part in self.parts)


class GraphPickleError(Exception):
    """Base of every error raised on purpose.

    `problem` says what is wrong, `details` lists its instances where there are several, `path` is the file or the
    place in the object that is concerned, if any, and `remedy` says what to do.
    """

    def __init__(self, *args: object, remedy: str = "", path: str | None = None, details: Iterable[str] = ()) -> None:
        self.problem = args[0] if args and isinstance(args[0], str) else ""
        self.remedy = remedy
        self.details = list(details)
        self._path = path
        if remedy or self.details:
            args = (str(self.message(self.details, remedy)), *args[1:])
        super().__init__(*args)

    @property
    def path(self) -> str | None:
        return self._path

    @property
    def phrase(self) -> Phrase:
        """The message, for quoting in another."""
        return self.message(self.details, self.remedy)

    def message(self, details: list[str], remedy: str) -> Phrase:
        """The message, as it would read with these details and this remedy."""
        if details:
            return Phrase(Phrase("\n  ").join([self.problem, *details]), "\n" if remedy else "", remedy)
        return Phrase(self.problem, ". " if remedy else "", remedy)


class UsageError(GraphPickleError, ValueError):
    """An argument is not one that the call accepts."""


class FileError(GraphPickleError, OSError):
    """A file could not be read or written. `errno` is the operating system's."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class UnsupportedValueError(GraphPickleError):
    """A value cannot be saved. `path` leads to it from the saved object."""

    def __init__(self, reason: str, steps: str = "", *, remedy: str = "") -> None:
        self.reason = f"{reason}. {remedy}" if remedy else reason
        super().__init__(self.reason)
        self.problem, self.remedy, self.steps = reason, remedy, steps

    def inside(self, step: str) -> "UnsupportedValueError":
        """Record one more step of the path while the error travels up."""
        self.steps = step + self.steps
        return self

    @property
    def path(self) -> str:
        return "root" + self.steps

    def message(self, details: list[str], remedy: str) -> Phrase:
        return Phrase(f"cannot save {self.path}: ", super().message(details, remedy))

    def __str__(self) -> str:
        return str(self.phrase)


class PayloadError(GraphPickleError):
    """The bytes are not a payload that can be loaded."""


class ForeignPayloadError(PayloadError):
    """The bytes are some other kind of file. `kind` names it, as "pt2" or "pickle" do, where it is known."""

    kind: str | None = None


class FormatVersionError(PayloadError):
    """The payload needs a newer graphpickle."""


class DamagedPayloadError(PayloadError):
    """The bytes changed after they were written."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.remedy = "Copy it again from its source, or save it again."

    def message(self, details: list[str], remedy: str) -> Phrase:
        return Phrase("the payload is damaged: ", super().message(details, remedy))

    def __str__(self) -> str:
        return str(self.phrase)


class InvalidPayloadError(PayloadError):
    """The checksums hold, but the tables break a rule of the format."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(problem)
        self.where = where
        self.remedy = "Save it again from the original graph."

    @property
    def path(self) -> str | None:
        return f"graph{self.where}" if self.where else None

    def message(self, details: list[str], remedy: str) -> Phrase:
        place = f" at {self.path}" if self.path else ""
        return Phrase(f"the payload is invalid{place}: ", super().message(details, remedy))

    def __str__(self) -> str:
        return str(self.phrase)


class LimitError(PayloadError):
    """The payload is larger than `limits=` allows. `limit` names the field of `Limits`."""

    def __init__(self, limit: str, allowed: int, needed: int) -> None:
        super().__init__(limit, allowed, needed)
        self.limit, self.allowed, self.needed = limit, allowed, needed
        self.problem = f"the payload needs at least {needed:,} where the limit {limit} is {allowed:,}"
        raised = Argument("limits", {limit: needed})
        self.remedy = Phrase("If you trust its source, pass ", raised, " with a higher value.")

    def __str__(self) -> str:
        return str(self.phrase)


class UntrustedError(GraphPickleError):
    """The payload refers to `names` that the caller has not trusted, or holds compiled code."""

    def __init__(self, names: Iterable[str], *, problem: str = "", remedy: str = "") -> None:
        self.names = list(names)
        super().__init__(self.names)
        self.problem = problem or "the payload refers to names outside the built-in table"
        self.remedy = remedy or Phrase("If you trust them to run, pass ", Argument("trusted", self.names), ".")

    def __str__(self) -> str:
        return str(self.phrase)


class MissingNameError(GraphPickleError):
    """The payload refers to an operator, function or class that this process lacks."""


class TorchVersionError(GraphPickleError):
    """A private API of torch is not as graphpickle knows it. Neither the object nor the payload is at fault."""


class CompileError(GraphPickleError):
    """Kernels could not be built for a program."""


class StateDictError(GraphPickleError):
    """`state_dict=` does not fit the payload. `details` has each key that does not."""

    def message(self, details: list[str], remedy: str) -> Phrase:
        listed = "; ".join(details[:_MOST_KEYS])
        more = f"; and {len(details) - _MOST_KEYS} more" if len(details) > _MOST_KEYS else ""
        return Phrase(self.problem, f": {listed}{more}" if details else "", ". " if remedy else "", remedy)


class DeviceError(GraphPickleError):
    """A device is unknown or absent, or the graph cannot be moved to it faithfully."""


class ProcessGroupError(GraphPickleError):
    """A mesh, a process group or a DTensor's part has no counterpart on this rank."""


class ConversionError(GraphPickleError):
    """A graph cannot be expressed faithfully in another form, such as Python source or FlexFlow's text."""


class CacheError(GraphPickleError):
    """A cache cannot be opened or used."""


class CacheMissError(CacheError):
    """The cache holds no entry that fits, and was told not to build one. `reasons` says why each did not fit."""

    reword_remedy: ClassVar[Callable[[str], str] | None] = None
    """Set by `graphpickle run --strict`, whose users pass flags and not Python arguments."""

    def __init__(self, *args: object, reasons: Iterable[str] = (), remedy: str = "") -> None:
        self.reasons = list(reasons)
        if remedy and CacheMissError.reword_remedy:
            remedy = CacheMissError.reword_remedy(remedy)
        super().__init__(*args, remedy=remedy, details=self.reasons)


class GraphPickleWarning(UserWarning):
    """Base of every warning issued on purpose."""


class MetadataWarning(GraphPickleWarning):
    """Some metadata was left out. The graph itself is whole."""
