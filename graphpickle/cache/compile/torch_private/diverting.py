"""The one patch behind `GraphCache.activate`.

It replaces `torch._dynamo.optimize`, which torch.compile looks up at each call. So it also reaches names that were
bound to torch.compile earlier, and what torch.compile returns is still made by torch.
"""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

# They call torch.compile for their user. Other parts of torch compile for their own ends.
_FOR_THE_USER = ("torch", "torch.compiler", "torch.nn.modules.module")


@dataclasses.dataclass(eq=False)
class Diversion:
    frame_cache: Callable[[object, int | None], Any]
    """Takes torch's wrapper of a backend, and a limit of variants."""
    forgo: Callable[[str], None]


_diversions: list[Diversion] = []
_replaced: list[Callable[..., Any]] = []


def start(diversion: Diversion) -> None:
    if not _diversions:
        # Not `torch._dynamo`, an attribute that is set only once its import has ended.
        dynamo: Any = sys.modules.get("torch._dynamo") or importlib.import_module("torch._dynamo")
        if dynamo.optimize is not _optimize:
            _replaced[:] = [dynamo.optimize]
            dynamo.optimize = _optimize
    _diversions.append(diversion)


def stop(diversion: Diversion) -> None:
    if diversion in _diversions:
        _diversions.remove(diversion)
        if not _diversions and torch._dynamo.optimize is _optimize:
            torch._dynamo.optimize = _replaced[0]


def _optimize(backend: Any = "inductor", **arguments: Any) -> Any:
    optimize = _replaced[0]
    if not _diversions or arguments.get("disable") or not _is_for_the_user():
        return optimize(backend, **arguments)
    wrappers = (torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper)
    compiler = backend
    if backend == "inductor":  # The program calls Dynamo itself.
        compiler = torch._TorchCompileInductorWrapper(None, None, arguments.get("dynamic"))
    elif not isinstance(backend, wrappers):
        compiler = torch._TorchCompileWrapper(backend, None, None, arguments.get("dynamic"))
    diversion = _diversions[-1]
    if arguments.get("guard_filter_fn") or type(compiler) not in wrappers:
        diversion.forgo("it is compiled with the option guard_filter_fn or use_aoti")
        return optimize(backend, **arguments)
    from graphpickle.cache.compile.torch_private.hooking import intercept

    frames = diversion.frame_cache(compiler, arguments.pop("recompile_limit", None))
    context = optimize(frames, **arguments)
    intercept(context, frames.convert)
    if isinstance(compiler, torch._TorchCompileInductorWrapper) and hasattr(context, "compiler_config"):
        with torch._inductor.config.patch(compiler.config):  # torch's own way to this imports the whole compiler.
            context.compiler_config = torch._inductor.config.get_config_copy()
    return context


def _is_for_the_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _FOR_THE_USER:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "functorch", "graphpickle")
