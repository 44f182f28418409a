"""Save and load PyTorch FX graphs: exact, safe and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from graphpickle._version import __version__
from graphpickle.errors import (
    CacheError,
    CacheMissError,
    CompileError,
    ConversionError,
    DamagedPayloadError,
    DeviceError,
    FileError,
    ForeignPayloadError,
    FormatVersionError,
    GraphPickleError,
    GraphPickleWarning,
    InvalidPayloadError,
    LimitError,
    MetadataWarning,
    MissingFileError,
    MissingNameError,
    PayloadError,
    ProcessGroupError,
    StateDictError,
    TorchVersionError,
    UnsupportedValueError,
    UntrustedError,
    UsageError,
)
from graphpickle.options import Limits, Options, Renamed

if TYPE_CHECKING:
    from graphpickle._devices.presence import register_fake_npu
    from graphpickle._devices.rules.table import device_rule
    from graphpickle.cache.entry import Entry
    from graphpickle.cache.graph_cache import GraphCache
    from graphpickle.cache.policy import Stats
    from graphpickle.compiled.program import CompiledProgram
    from graphpickle.compiling.building import compile as compile
    from graphpickle.drop_in import Replacement, replace_torch_pickler
    from graphpickle.pickler import GraphPickler, debug_dumps, dump, dumps, load, loads, register_type, untrusted_names
    from graphpickle.tools.compare.comparison import differences, node_kinds
    from graphpickle.tools.fingerprint import fingerprint
    from graphpickle.tools.flexflow import to_flexflow
    from graphpickle.tools.normalize import normalize, unstable_targets
    from graphpickle.tools.source.writer import to_source
    from graphpickle.tools.summary import Frame, GraphSummary, Summary, Value, Weights, inspect

# Imported on first use, so that inspect() and the command line need not wait for torch.
_HOMES = {
    "_devices.presence": ("register_fake_npu",),
    "_devices.rules.table": ("device_rule",),
    "pickler": ("GraphPickler", "debug_dumps", "dump", "dumps", "load", "loads", "register_type", "untrusted_names"),
    "drop_in": ("Replacement", "replace_torch_pickler"),
    "compiling.building": ("compile",),
    "compiled.program": ("CompiledProgram",),
    "cache.entry": ("Entry",),
    "cache.policy": ("Stats",),
    "cache.graph_cache": ("GraphCache",),
    "tools.compare": ("differences", "node_kinds"),
    "tools.fingerprint": ("fingerprint",),
    "tools.flexflow": ("to_flexflow",),
    "tools.normalize": ("normalize", "unstable_targets"),
    "tools.source": ("to_source",),
    "tools.summary": ("Frame", "GraphSummary", "Summary", "Value", "Weights", "inspect"),
}

# Without compile, so that `import *` does not hide the builtin.
__all__ = [
    "CacheError",
    "CacheMissError",
    "CompileError",
    "CompiledProgram",
    "ConversionError",
    "DamagedPayloadError",
    "DeviceError",
    "Entry",
    "FileError",
    "ForeignPayloadError",
    "FormatVersionError",
    "Frame",
    "GraphCache",
    "GraphPickleError",
    "GraphPickleWarning",
    "GraphPickler",
    "GraphSummary",
    "InvalidPayloadError",
    "LimitError",
    "Limits",
    "MetadataWarning",
    "MissingFileError",
    "MissingNameError",
    "Options",
    "PayloadError",
    "ProcessGroupError",
    "Renamed",
    "Replacement",
    "StateDictError",
    "Stats",
    "Summary",
    "TorchVersionError",
    "UnsupportedValueError",
    "UntrustedError",
    "UsageError",
    "Value",
    "Weights",
    "__version__",
    "debug_dumps",
    "device_rule",
    "differences",
    "dump",
    "dumps",
    "fingerprint",
    "inspect",
    "load",
    "loads",
    "node_kinds",
    "normalize",
    "register_fake_npu",
    "register_type",
    "replace_torch_pickler",
    "to_flexflow",
    "to_source",
    "unstable_targets",
    "untrusted_names",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "compile"]
