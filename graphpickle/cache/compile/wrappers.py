"""What `GraphCache.compile` returns: a module for a module, and a function for anything else."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from graphpickle.cache.compile.frames import FrameCache
from graphpickle.cache.compile.job import Job
from graphpickle.cache.compile.torch_private.backends import Backend
from graphpickle.cache.compile.torch_private.hooking import compiled_call
from graphpickle.cache.compile.torch_private.module import CompiledModule, original
from graphpickle.cache.keys.environment import identify
from graphpickle.cache.policy import Policy
from graphpickle.errors import UsageError

_DYNAMO_OPTIONS = frozenset({"guard_filter_fn", "use_aoti"})
_FRAME_ARGUMENTS = {
    "backend",
    "mode",
    "options",
    "fullgraph",
    "dynamic",
    "name",
    "recompile_limit",
    "isolate_recompiles",
}


def cached_compile(policy: Policy, model: Any, options: Mapping[str, Any]) -> Any:
    _validate(model, options)
    model = original(model)
    if options.get("disable"):
        return model
    label = identify(model)[0]
    if special := _DYNAMO_OPTIONS.intersection(options.get("options") or ()):
        policy.forgo(label, f"it is compiled with the option {min(special)}")
        return torch.compile(model, **options)
    try:
        job = Job(policy, Backend.of(options), label, options.get("recompile_limit"))
    except RuntimeError as error:  # an unknown backend, mode or option
        raise UsageError(f"torch.compile refuses these arguments: {error}") from error
    call = _compiled(job, model, options)

    def bypassed(method: str) -> None:
        job.say_once(
            label,
            f"runs {method}() uncompiled, since only calls of the module itself are compiled. "
            "Write `model.forward = cache.compile(model.forward)` and call the method on `model`.",
        )

    if isinstance(model, nn.Module):
        return CompiledModule(model, call, lambda other: cached_compile(policy, other, options), bypassed)
    return functools.update_wrapper(call, model, updated=())


def _compiled(job: Job, model: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    frames = FrameCache(job)
    unknown = sorted(name for name, value in options.items() if value and name not in _FRAME_ARGUMENTS)
    if not unknown:
        return compiled_call(model, frames, frames.convert, bool(options.get("fullgraph")), options.get("dynamic"))
    job.say_once(str(job.label), f"is cached graph by graph, so Dynamo runs in every process: it has {unknown[0]}=")
    others = {name: value for name, value in options.items() if name not in ("backend", "mode", "options")}
    compiled = torch.compile(model, backend=frames, **others)
    return lambda *args, **kwargs: compiled(*args, **kwargs)


def _validate(model: Any, options: Mapping[str, Any]) -> None:
    if not callable(model):
        raise UsageError(f"a {type(model).__name__} cannot be compiled", remedy="Pass a module or a function.")
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options.keys() - known:
        raise UsageError(f"torch.compile has no argument {name!r}", remedy=f"It takes {', '.join(known)}.")
    if options.get("mode") is not None and options.get("options") is not None:
        raise UsageError("mode= and options= exclude each other", remedy="Pass one of them.")
