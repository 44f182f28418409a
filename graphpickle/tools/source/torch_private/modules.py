"""What source code has to recreate of a module."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree

from graphpickle._torch import hooks, input_guards
from graphpickle._torch.closures import describe_closure
from graphpickle._torch.programs import GUARDS_MODULE
from graphpickle.tools.source.text import Unwritable

_BOOKKEEPING = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    *("_flat_weights", "_flat_weight_refs"),  # derived from a recurrent layer's parameters
    *("_load_hook", "_initialize_hook"),  # a lazy layer's handles on its own hooks
    "_packed_params",  # a quantized layer's weights, which the state_dict supplies
}
_NORMALIZATIONS: dict[type, str] = {
    parametrizations._WeightNorm: "parametrizations.weight_norm",
    parametrizations._SpectralNorm: "parametrizations.spectral_norm",
    WeightNorm: "weight_norm",
    SpectralNorm: "spectral_norm",
}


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
    functions = [hook.function for hook in call_hooks(module) if type(hook.function) in _NORMALIZATIONS]
    computed = [function.name for function in functions if isinstance(function, WeightNorm | SpectralNorm)]
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING and name not in computed}


def call_hooks(module: nn.Module) -> Iterator[hooks.Hook]:
    """The hooks that run when the module is called, less the input checks of ExportedProgram.module()."""
    for hook in hooks.hooks_of(module):
        is_torchs = hooks.is_input_check(hook.function) or describe_closure(hook.function) is not None
        if hook.kind.runs_on in ("forward", "backward") and not is_torchs:
            yield hook


def count_saving_hooks(module: nn.Module) -> int:
    """These may give the state_dict other keys than the module's tensors have."""
    return sum(hook.kind.runs_on == "state_dict" for hook in hooks.hooks_of(module))


def is_input_check(module: nn.Module | None) -> bool:
    return f"{type(module).__module__}.{type(module).__qualname__}" == GUARDS_MODULE


def has_input_checks(module: nn.Module) -> bool:
    """Whether this is a result of ExportedProgram.module() whose checks have not been switched off."""
    is_hooked = any(hooks.is_input_check(hook.function) for hook in hooks.hooks_of(module))
    return is_hooked and bool(getattr(module, "validate_inputs", True))


def input_checks(module: fx.GraphModule) -> list[input_guards.Guard]:
    """What a call checks of the flattened inputs: with a child module, or else with a hook that reads meta["val"]."""
    for node in module.graph.find_nodes(op="call_module"):
        if is_input_check(child := module.get_submodule(node.target)):
            try:
                return input_guards.recover_guards(child, module)
            except (ValueError, SyntaxError) as error:
                raise Unwritable(str(error)) from error
    return input_guards.guards_from_metadata(module) if has_input_checks(module) else []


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
