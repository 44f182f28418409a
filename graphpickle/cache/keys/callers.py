"""For whom a frame works, told from its callers."""

import gc
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from graphpickle.cache.keys.origins import is_toolchain


def is_library(module: str) -> bool:
    """Whether a module of the toolchain works for whoever calls it, unlike the tracers."""
    is_tracer = module.startswith(("torch", "functorch", "graphpickle")) and module != "torch.serialization"
    return is_toolchain(module) and not is_tracer


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers, up to the call into the cache."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("graphpickle."):
        yield frame
        frame = frame.f_back


def is_incidental(frame: FrameType) -> bool:
    """Whether a frame runs for an import, a log message, the garbage collector or a search through every module."""
    collector_callbacks = [_code_of(callback) for callback in gc.callbacks]
    return any(
        caller.f_code.co_name in ("_find_and_load", "_find_spec", "__del__", "_showwarnmsg")
        or caller.f_code in collector_callbacks
        or _finalizes_garbage(caller)
        or caller.f_globals.get("__name__") == "logging"
        or _answers_a_search(caller)
        for caller in stack(frame)
    )


def _finalizes_garbage(frame: FrameType) -> bool:
    """A finalizer is given the dead reference when its object goes, and nothing when the program calls it."""
    return frame.f_code is weakref.finalize.__call__.__code__ and frame.f_locals["_"] is not None


def _code_of(callback: Any) -> CodeType | None:
    """Of a function, a method, a partial or a callable object."""
    function = getattr(callback, "func", callback)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _answers_a_search(frame: FrameType) -> bool:
    """Pickle and inspect ask every imported module for attributes, which wakes those that load lazily."""
    if frame.f_code.co_name not in ("__getattr__", "__getattribute__") or not frame.f_back:
        return False
    asked = frame.f_locals.get(frame.f_code.co_varnames[0])  # a module, or a name if the function is the module's
    return issubclass(type(asked), ModuleType | str) and is_toolchain(frame.f_back.f_globals.get("__name__"))
