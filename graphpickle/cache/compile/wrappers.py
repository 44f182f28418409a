"""What `GraphCache.compile` returns: a module for a module, and a function for anything else."""

import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graphpickle.cache.compile.dispatch import Dispatcher
from graphpickle.cache.compile.torch_private.module import CompiledModule, original
from graphpickle.cache.stores.store import Store
from graphpickle.cache.tally import Tally
from graphpickle.errors import UsageError

log = logging.getLogger("graphpickle.cache")

_DYNAMO_OPTIONS = frozenset({"guard_filter_fn", "use_aoti"})


def cached_compile(store: Store, tally: Tally, model: Any, options: Mapping[str, Any]) -> Any:
    _validate(model, options)
    model = original(model)
    if options.get("disable"):
        return model
    if special := _DYNAMO_OPTIONS.intersection(options.get("options") or ()):
        log.warning("a function compiled with the option %s is not cached", min(special))
        return torch.compile(model, **options)
    try:
        dispatch = Dispatcher(store, tally, model, options)
    except RuntimeError as error:  # an unknown backend, mode or option
        raise UsageError(f"torch.compile refuses these arguments: {error}") from error

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or isinstance(next(iter(args), None), torch.fx.Proxy):
            return model(*args, **kwargs)  # An outer trace takes in the original.
        return dispatch(args, kwargs)

    if isinstance(model, nn.Module):
        return CompiledModule(model, call, lambda other: cached_compile(store, tally, other, options))
    return functools.update_wrapper(call, model, updated=())


def _validate(model: Any, options: Mapping[str, Any]) -> None:
    if not callable(model):
        raise UsageError(f"a {type(model).__name__} cannot be compiled. Pass a module or a function.")
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options.keys() - known:
        raise UsageError(f"torch.compile has no argument {name!r}. It takes {', '.join(known)}.")
    if options.get("mode") is not None and options.get("options") is not None:
        raise UsageError("mode= and options= exclude each other. Pass one of them.")
