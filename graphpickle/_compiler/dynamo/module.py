"""The module that `GraphCache.compile` returns."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def original(model: Any) -> Any:
    """The module inside one that this cache or torch.compile has wrapped."""
    while isinstance(model, nn.Module) and "_orig_mod" in {**vars(model), **vars(model).get("_modules", {})}:
        if type(model) is not CompiledModule and not type(model).__module__.startswith("torch."):
            break
        model = model._orig_mod
    return model


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: "CompiledModule", *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._orig_mod, name)(*args, **kwargs)
        return self if result is self._orig_mod else result

    return method


def _shared(table: str) -> property:
    """Sequential and ModuleList replace their table of children when one is deleted."""
    return property(
        lambda self: vars(vars(self).get("_orig_mod", self))[table],
        lambda self, value: vars(self).update({table: value}),
    )


class CompiledModule(nn.Module):
    """Shares all state with the original, `_orig_mod`, under the same names: their checkpoints are interchangeable.

    The original is not among its children, so it passes for an instance of the original's class. Libraries find the
    layers to hook that way.
    """

    _orig_mod: nn.Module

    def __init__(
        self,
        module: nn.Module,
        call: Callable[..., Any],
        wrap: Callable[[nn.Module], nn.Module],
        bypassed: Callable[[str], None],
    ) -> None:
        """`bypassed` is told the name of each method that is called with a tensor, and so runs uncompiled."""
        super().__init__()
        del vars(self)["training"]
        vars(self).update({table: vars(module)[table] for table in _TABLES})  # For code that reads `__dict__`.
        self._load_state_dict_post_hooks[0] = _run_load_hooks
        forward = functools.update_wrapper(call, module.forward, updated=())
        vars(self).update(_orig_mod=module, _wrap=wrap, _bypassed=bypassed, forward=forward)

    def __getattr__(self, name: str) -> Any:
        value = getattr(vars(self).get("_orig_mod"), name)
        is_models_own = type(value) is MethodType and not name.startswith("_") and value.__self__ is self._orig_mod
        if not is_models_own or torch.compiler.is_compiling():
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            if any(isinstance(argument, torch.Tensor) for argument in (*args, *kwargs.values())):
                self._bypassed(name)
            return value(*args, **kwargs)

        return method

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self).get("_orig_mod", self))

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


def _run_load_hooks(wrapper: CompiledModule, incompatible_keys: object) -> None:
    """A parent's `load_state_dict` runs its children's hooks itself, and knows only the wrapper."""
    for hook in wrapper._orig_mod._load_state_dict_post_hooks.values():
        hook(wrapper._orig_mod, incompatible_keys)


# The wrapper keeps what concerns its own call, and its place among its parent's modules. A module may override any
# other method, so those go to the original.
_KEPT = re.compile(r"forward|compile|register_\w*(forward|backward)\w*|(named_)?modules|get_submodule")
for _name in _TABLES:
    setattr(CompiledModule, _name, _shared(_name))
for _name, _member in vars(nn.Module).items():
    if inspect.isfunction(_member) and not _name.startswith("_") and not _KEPT.fullmatch(_name):
        setattr(CompiledModule, _name, _forwarded(_name))
for _name in (
    *("_apply", "_load_from_state_dict", "_register_state_dict_hook", "_register_load_state_dict_pre_hook"),
    *("__len__", "__iter__", "__getitem__"),
):
    setattr(CompiledModule, _name, _forwarded(_name))
