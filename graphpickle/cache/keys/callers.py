"""For whom a Python frame works, told from its callers."""

import gc
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from graphpickle._compiler.introspect.origins import is_toolchain_scope, package_of


def is_tracer(frame: FrameType) -> bool:
    """Whether a frame is torch's or the cache's own."""
    return _is_tracers_name(frame.f_globals.get("__name__")) and is_toolchain_scope(frame.f_globals)


def is_library(frame: FrameType) -> bool:
    """Whether a frame is in a part of the toolchain that works for whoever calls it, unlike the tracers."""
    return not _is_tracers_name(frame.f_globals.get("__name__")) and is_toolchain_scope(frame.f_globals)


def _is_tracers_name(module: object) -> bool:
    return package_of(module) in ("torch", "functorch", "torchgen", "graphpickle") and module != "torch.serialization"


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, up to the call into the cache."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("graphpickle."):
        yield frame
        frame = frame.f_back


def is_incidental(frame: FrameType) -> bool:
    """Whether a frame runs for an import, a log message, the garbage collector or a search through every module."""
    collector_callbacks = [_code_of(callback) for callback in gc.callbacks]
    return any(
        caller.f_code.co_name == "__del__"
        or caller.f_code in collector_callbacks
        or (_is_housekeeping(caller) and is_toolchain_scope(caller.f_globals))
        or _answers_a_search(caller)
        for caller in stack(frame)
    )


def _is_housekeeping(frame: FrameType) -> bool:
    if frame.f_code is weakref.finalize.__call__.__code__:
        return frame.f_locals["_"] is not None  # It gets the dead reference, but nothing if the program calls it.
    is_import_or_warning = frame.f_code.co_name in ("_find_and_load", "_find_spec", "_showwarnmsg")
    return is_import_or_warning or frame.f_globals.get("__name__") == "logging"


def _code_of(callback: Any) -> CodeType | None:
    """Of a function, a method, a partial or a callable object."""
    function = getattr(callback, "func", callback)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _answers_a_search(frame: FrameType) -> bool:
    """Pickle and inspect ask every imported module for attributes, which wakes those that load lazily."""
    if frame.f_code.co_name not in ("__getattr__", "__getattribute__") or not frame.f_back:
        return False
    asked = frame.f_locals.get(frame.f_code.co_varnames[0])  # a module, or a name if the function is the module's
    return issubclass(type(asked), ModuleType | str) and is_toolchain_scope(frame.f_back.f_globals)
