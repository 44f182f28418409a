"""What `GraphCache.compile` returns: a module for a module, and a function for anything else."""

import copy
import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from graphpickle._torch import compile_state, compile_values
from graphpickle.cache.compiling import Dispatcher
from graphpickle.cache.store import Store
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


def original(model: Any) -> Any:
    """The module inside one that this cache or torch.compile has wrapped."""
    while isinstance(model, CompiledModule) or compile_state.is_compiled_module(model):
        model = model._orig_mod
    return model


def _validate(model: Any, options: Mapping[str, Any]) -> None:
    if not callable(model):
        raise UsageError(f"a {type(model).__name__} cannot be compiled. Pass a module or a function.")
    known = list(inspect.signature(torch.compile).parameters)[1:]
    for name in options.keys() - known:
        raise UsageError(f"torch.compile has no argument {name!r}. It takes {', '.join(known)}.")
    if options.get("mode") is not None and options.get("options") is not None:
        raise UsageError("mode= and options= exclude each other. Pass one of them.")


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: "CompiledModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._orig_mod, name)(*args, **kwargs)
        return self if result is self._orig_mod else result

    return method


class CompiledModule(nn.Module):
    """Shares all state with the original, `_orig_mod`, under the same names: their checkpoints are interchangeable."""

    _orig_mod: nn.Module

    def __init__(self, module: nn.Module, call: Callable[..., Any], wrap: Callable[[nn.Module], nn.Module]) -> None:
        super().__init__()
        del vars(self)["training"]
        compile_values.share_module_tables(module, self)

        @functools.wraps(module.forward, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        vars(self).update(_orig_mod=module, _wrap=wrap, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_orig_mod"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":  # Libraries wrap a module's forward by assigning to it.
            vars(self)[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._orig_mod)})

    def __repr__(self) -> str:
        return f"CompiledModule({self._orig_mod!r})"

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __copy__(self) -> nn.Module:
        return self._wrap(self._orig_mod)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return self._wrap(copy.deepcopy(self._orig_mod, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the original: a checkpoint must not carry the cache's secret."""
        return copy.copy, (self._orig_mod,)


# Methods that a module may override, or that involve its own hooks.
for _name in (
    *("train", "apply", "to", "_apply", "state_dict", "load_state_dict", "_load_from_state_dict"),
    *("__len__", "__iter__", "__getitem__"),
):
    setattr(CompiledModule, _name, _forwarded(_name))
