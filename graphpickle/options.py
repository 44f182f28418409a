"""The settings of a save, and the limits of a load."""

import dataclasses
import os
from collections.abc import Callable, Mapping

from graphpickle.errors import Argument, LimitError, Phrase, UsageError

Progress = Callable[[int, int], object]
"""Called with the bytes of tensor data handled so far, and their total."""

TENSOR_MODES = ("real", "fake", "external")


@dataclasses.dataclass(frozen=True)
class Options:
    """How to save. The first three fields mean what they mean in torch's own GraphPickler.

    Args:
        ops_filter: Called with each operator's name, such as "torch.ops.aten.add.Tensor". False refuses the save.
        node_metadata_key_filter: Called with each key of `node.meta`. False leaves it out.
        ignore_raw_node: Save None in place of a Node whose graph is not saved, instead of refusing it.
        tensors: "real" keeps tensor data, "fake" keeps none, and "external" leaves out what `state_dict()` holds.
        compress_weights: False stores the weights raw and aligned, so that `load(mmap=True)` can map them.
        compression_level: The zstd level of the graph and its metadata, from -100 to 22.

    Raises:
        UsageError: A value is not one of these.
    """

    ops_filter: Callable[[str], bool] | None = None
    node_metadata_key_filter: Callable[[str], bool] | None = None
    ignore_raw_node: bool = False
    tensors: str = "real"
    compress_weights: bool = True
    compression_level: int = 3

    def __post_init__(self) -> None:
        tensors = str(self.tensors).strip().lower()
        if tensors not in TENSOR_MODES:
            raise UsageError(
                f"tensors={self.tensors!r} is not known", remedy=f"Use one of {', '.join(map(repr, TENSOR_MODES))}."
            )
        object.__setattr__(self, "tensors", tensors)
        if type(self.compression_level) is not int or not -100 <= self.compression_level <= 22:
            raise UsageError(
                Phrase(Argument("compression_level", self.compression_level), " is no zstd level"),
                remedy="Use -100 to 22.",
            )
        for name in ("ops_filter", "node_metadata_key_filter"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise UsageError(
                    f"{name}={getattr(self, name)!r} cannot be called", remedy="Pass a function of a name, or None."
                )
        for name in ("ignore_raw_node", "compress_weights"):
            if getattr(self, name) not in (True, False):
                raise UsageError(f"{name}={getattr(self, name)!r} is not a boolean", remedy="Pass True or False.")


@dataclasses.dataclass(frozen=True)
class Renamed:
    """A value for `state_dict=` whose keys differ from the payload's, as when a model was exported inside a wrapper.

    Args:
        weights: A mapping, or the path or URL of a safetensors file, an index of shards or a model's folder.
        rename: A prefix to put before each of its keys, such as "model.", or a function from its key to the payload's.

    Raises:
        UsageError: An argument is of the wrong kind.
    """

    weights: Mapping[str, object] | str | os.PathLike[str]
    rename: str | Callable[[str], str]

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping | str | os.PathLike):
            raise UsageError(f"Renamed got a {type(self.weights).__name__}", remedy="Pass a mapping or a path first.")
        if not (isinstance(self.rename, str) or callable(self.rename)):
            raise UsageError(f"rename={self.rename!r:.100} is not understood", remedy="Pass a prefix or a function.")


@dataclasses.dataclass(frozen=True)
class Limits:
    """The most that a payload may ask of a load. Past a limit, the load raises LimitError.

    Args:
        max_decompressed_bytes: Of the graph and its metadata; and, apart from those, of all compiled code.
        max_compression_ratio: Bounds the time and memory of a load, for each byte of the payload.
        max_nodes: In all graphs.
        max_values: Values stored, and values to copy or hash, counting a shared one each time.
        max_depth: Nesting of values, and of symbolic expressions.
        max_expression_size: Terms of one symbolic expression, multiplied out.
        max_exponent: Exponents and degrees in symbolic expressions.
        max_tensor_bytes: Of all real storages.

    Raises:
        UsageError: A value is not a whole number of zero or more.
    """

    max_decompressed_bytes: int = 1 << 30
    max_compression_ratio: int = 500
    max_nodes: int = 10_000_000
    max_values: int = 50_000_000
    max_depth: int = 100
    max_expression_size: int = 100_000
    max_exponent: int = 256
    max_tensor_bytes: int = 4 << 40

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 0:
                raise UsageError(f"{name}={value!r} is not a limit", remedy="Pass a whole number of zero or more.")

    def enforce(self, limit: str, needed: int) -> None:
        """Raise LimitError if `needed` is over the field named `limit`."""
        if needed > getattr(self, limit):
            raise LimitError(limit, getattr(self, limit), needed)


def as_limits(limits: Limits | Mapping[str, int] | None) -> Limits:
    """What `limits=` accepts, as Limits."""
    if isinstance(limits, Limits):
        return limits
    known = [field.name for field in dataclasses.fields(Limits)]
    if limits is None or (isinstance(limits, Mapping) and set(limits) <= set(known)):
        return Limits(**(limits or {}))
    raise UsageError(
        f"limits={limits!r} is not understood", remedy=f"Pass Limits(...) or a dict with keys among {known}."
    )
