"""What `GraphCache.compile` returns: a module for a module, and a function for anything else."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graphpickle._compiler import Bypass
from graphpickle.cache.lookup import step_aside
from graphpickle.cache.policy import Policy
from graphpickle.errors import UsageError

_UNCACHED_OPTIONS = frozenset({"guard_filter_fn", "use_aoti"})
_KNOWN_ARGUMENTS = {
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
    if options.get("disable"):
        return model
    if policy.is_disabled:
        return _plainly(model, options)
    try:
        return _through_the_cache(policy, model, options)
    except Exception as error:
        plain = _plainly(model, options)  # If the arguments are at fault, this raises.
        step_aside(policy, getattr(model, "__qualname__", type(model).__qualname__), error)
        return plain


def _through_the_cache(policy: Policy, model: Any, options: Mapping[str, Any]) -> Any:
    from graphpickle.cache.self_test import require_working_torch

    require_working_torch(policy)
    from graphpickle._compiler.dynamo.frames import compiled_call
    from graphpickle._compiler.dynamo.module import CompiledModule, original
    from graphpickle._compiler.inductor.backends import Backend
    from graphpickle.cache.compile.converter import CachingConverter
    from graphpickle.cache.keys.environment import identify

    unknown = {name for name, value in options.items() if value is not None} - _KNOWN_ARGUMENTS - {"disable"}
    for name in sorted(unknown | _UNCACHED_OPTIONS.intersection(options.get("options") or ())):
        raise Bypass(f"it is compiled with {name}")
    if inspect.isclass(model):
        raise Bypass("it is a class. Compile its instances, or use activate()")
    model = original(model)
    label = identify(model)[0]
    converter = CachingConverter(policy, Backend.for_compile(options), label, options.get("recompile_limit"))
    call = compiled_call(
        model, converter.backend, converter.convert, bool(options.get("fullgraph")), options.get("dynamic")
    )
    if not isinstance(model, nn.Module):
        return functools.update_wrapper(call, model, updated=())

    def runs_uncompiled(method: str) -> None:
        policy.say_once(
            f"{label} runs {method}() uncompiled, since only calls of the module itself are compiled. "
            "Write `model.forward = cache.compile(model.forward)` and call the method on `model`."
        )

    return CompiledModule(model, call, lambda other: cached_compile(policy, other, options), runs_uncompiled)


def _plainly(model: Any, options: Mapping[str, Any]) -> Any:
    """torch.compile, but a module keeps the keys of its `state_dict`, as it does under the cache."""
    from graphpickle._compiler.dynamo.module import CompiledModule, original

    model = original(model)
    try:
        compiled = torch.compile(model, **options)
    except RuntimeError as error:  # an unknown backend, mode or option
        raise UsageError(f"torch.compile refuses these arguments: {error}") from error
    if not isinstance(model, nn.Module):
        return compiled
    return CompiledModule(
        model,
        lambda *args, **kwargs: compiled(*args, **kwargs),
        lambda other: _plainly(other, options),
        lambda method: None,
    )


def _validate(model: Any, options: Mapping[str, Any]) -> None:
    if not callable(model):
        raise UsageError(f"a {type(model).__name__} cannot be compiled", remedy="Pass a module or a function.")
    signature = inspect.getfullargspec(inspect.unwrap(torch.compile))
    known = signature.kwonlyargs
    for name in options.keys() - known if not signature.varkw else ():  # A plug-in's wrapper may take any.
        raise UsageError(f"torch.compile has no argument {name!r}", remedy=f"It takes {', '.join(known)}.")
    if options.get("mode") is not None and options.get("options") is not None:
        raise UsageError("mode= and options= exclude each other", remedy="Pass one of them.")
