"""The module that `GraphCache.compile` returns."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch._dynamo import OptimizedModule


def original(model: Any) -> Any:
    """The module inside one that this cache or torch.compile has wrapped."""
    while isinstance(model, CompiledModule | OptimizedModule):
        model = model._orig_mod
    return model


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
        for table in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(module)[table]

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
