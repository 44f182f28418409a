"""Every error and warning that graphpickle raises on purpose."""

from collections.abc import Iterable


class GraphPickleError(Exception):
    """Base of every error raised on purpose."""


class UsageError(GraphPickleError, ValueError):
    """An argument is not one that the call accepts."""


class FileError(GraphPickleError, OSError):
    """A file could not be read or written. `errno` is the operating system's."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or its folder does not exist."""


class UnsupportedValueError(GraphPickleError):
    """A value cannot be saved. `path` leads to it from the saved object."""

    def __init__(self, reason: str, steps: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.steps = steps

    def inside(self, step: str) -> "UnsupportedValueError":
        """Record one more step of the path while the error travels up."""
        self.steps = step + self.steps
        return self

    @property
    def path(self) -> str:
        return "root" + self.steps

    def __str__(self) -> str:
        return f"cannot save {self.path}: {self.reason}"


class PayloadError(GraphPickleError):
    """The bytes are not a payload that can be loaded."""


class ForeignPayloadError(PayloadError):
    """The bytes are some other kind of file."""


class FormatVersionError(PayloadError):
    """The payload needs a newer graphpickle."""


class DamagedPayloadError(PayloadError):
    """The bytes changed after they were written."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"the payload is damaged: {self.problem}. Copy it again from its source, or save it again."


class InvalidPayloadError(PayloadError):
    """The checksums hold, but the tables break a rule of the format."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.where = where

    def __str__(self) -> str:
        place = f" at graph{self.where}" if self.where else ""
        return f"the payload is invalid{place}: {self.problem}. Save it again from the original graph."


class LimitError(PayloadError):
    """The payload is larger than `limits=` allows. `limit` names the field of `Limits`."""

    def __init__(self, limit: str, allowed: int, needed: int) -> None:
        super().__init__(limit, allowed, needed)
        self.limit, self.allowed, self.needed = limit, allowed, needed

    def __str__(self) -> str:
        return (
            f"the payload needs at least {self.needed:,} where the limit {self.limit} is {self.allowed:,}. "
            f"If you trust its source, pass limits=Limits({self.limit}=...) with a higher value."
        )


class UntrustedError(GraphPickleError):
    """The payload refers to `names`, which the caller has not trusted."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        super().__init__(self.names)

    def __str__(self) -> str:
        return (
            "the payload refers to names outside the built-in table. "
            f"If you trust them to run, pass trusted={self.names!r}."
        )


class MissingNameError(GraphPickleError):
    """The payload refers to an operator, function or class that this process lacks."""


class StateDictError(GraphPickleError):
    """`state_dict=` does not fit the payload."""


class DeviceError(GraphPickleError):
    """A device is unknown or absent, or the graph cannot be moved to it faithfully."""


class ConversionError(GraphPickleError):
    """A graph cannot be expressed faithfully in another form, such as Python source or FlexFlow's text."""


class CacheError(GraphPickleError):
    """A cache cannot be opened or used."""


class GraphPickleWarning(UserWarning):
    """Base of every warning issued on purpose."""


class MetadataWarning(GraphPickleWarning):
    """Some metadata was left out. The graph itself is whole."""
