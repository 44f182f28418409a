"""What source code has to recreate of a module."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree

from graphpickle._torch.closures import describe_closure
from graphpickle._torch.programs import GUARDS_MODULE

_BOOKKEEPING = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    *("_flat_weights", "_flat_weight_refs"),  # derived from a recurrent layer's parameters
    *("_load_hook", "_initialize_hook"),  # a lazy layer's handles on its own hooks
    "_packed_params",  # a quantized layer's weights, which the state_dict supplies
}
_STATE_DICT_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_NORMALIZATIONS: dict[type, str] = {
    parametrizations._WeightNorm: "parametrizations.weight_norm",
    parametrizations._SpectralNorm: "parametrizations.spectral_norm",
    WeightNorm: "weight_norm",
    SpectralNorm: "spectral_norm",
}


class Hook(NamedTuple):
    """One call that would register a hook."""

    method: str
    function: Any
    options: dict[str, bool]


class Normalization(NamedTuple):
    function: str  # the one in torch.nn.utils that adds it
    options: dict[str, object]


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike named_children(), with every name of a child that has several."""
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def attributes_of(module: nn.Module) -> dict[str, object]:
    """The plain attributes that are the module's own, rather than nn.Module's."""
    normalizations = (
        hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm | SpectralNorm)
    )
    computed = [hook.name for hook in normalizations if type(hook) in _NORMALIZATIONS]
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING and name not in computed}


def call_hooks(module: nn.Module) -> Iterator[Hook]:
    """The hooks that run when the module is called, less the input checks of ExportedProgram.module()."""
    backward = "register_full_backward_hook" if module._is_full_backward_hook else "register_backward_hook"
    tables: dict[str, tuple[Any, dict[str, Any]]] = {
        "register_forward_pre_hook": (
            module._forward_pre_hooks,
            {"with_kwargs": module._forward_pre_hooks_with_kwargs},
        ),
        "register_forward_hook": (
            module._forward_hooks,
            {"with_kwargs": module._forward_hooks_with_kwargs, "always_call": module._forward_hooks_always_called},
        ),
        "register_full_backward_pre_hook": (module._backward_pre_hooks, {}),
        backward: (module._backward_hooks, {}),
    }
    for method, (hooks, flags) in tables.items():
        for key, function in hooks.items():
            is_check = getattr(function, "__name__", None) == "_check_input_constraints_pre_hook"
            if not is_check and describe_closure(function) is None:
                yield Hook(method, function, {flag: True for flag, keys in flags.items() if key in keys})


def count_saving_hooks(module: nn.Module) -> int:
    """These may give the state_dict other keys than the module's tensors have."""
    return sum(len(getattr(module, table)) for table in _STATE_DICT_HOOKS)


def is_input_check(module: nn.Module | None) -> bool:
    return f"{type(module).__module__}.{type(module).__qualname__}" == GUARDS_MODULE


def normalization(step: object) -> Normalization | None:
    """For a parametrization or hook of torch's own."""
    function = _NORMALIZATIONS.get(type(step))
    if function is None:
        return None
    options = ("name", "n_power_iterations", "eps", "dim")
    return Normalization(function, {option: getattr(step, option) for option in options if hasattr(step, option)})


def is_constant_node(context: object) -> bool:
    """Whether a node of a module's input or output structure stands for `context.value`."""
    return isinstance(context, pytree.ConstantNode)
