"""torch's private Python bindings, and the ATen operators behind them."""

from collections.abc import Iterator
from typing import Any

import torch

_BINDING_NAMESPACES = ("torch._C._nn", "torch._C._VariableFunctions")
_NESTINGS = [f"_{kind}_{step}_nesting" for kind in ("vmap", "grad", "jvp") for step in ("increment", "decrement")]
_DUAL_LEVELS = ("_enter_dual_level", "_exit_dual_level")
_MODE_SWITCHES = {
    "torch._C": (*_DUAL_LEVELS, "_set_fwd_grad_enabled"),
    "torch._C._autograd": ("_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"),
    "torch._C._functorch": (*_NESTINGS, "set_inplace_requires_grad_allowed"),
    "torch._functorch.eager_transforms": ("_set_tensor_requires_grad",),
    "torch._functorch.predispatch": (*_NESTINGS, *_DUAL_LEVELS, "lazy_load_decompositions"),
    "torch.autograd.grad_mode": ("_enter_inference_mode", "_exit_inference_mode"),
}


def find_in_torch(name: str) -> Any | None:
    """What a dotted name that starts with "torch." refers to, or None if this version lacks it."""
    found: Any = torch
    for part in name.split(".")[1:]:
        found = getattr(found, part, None)
    return found


def private_mode_switches() -> list[Any]:
    """What Dynamo calls to enter and leave function transforms and inference mode. FX takes them for pure."""
    found = (find_in_torch(f"{module}.{name}") for module, names in _MODE_SWITCHES.items() for name in names)
    return [switch for switch in found if switch is not None]


def hidden_bindings() -> Iterator[Any]:
    """The C functions without an underscore that neither `torch` nor `torch.nn.functional` exposes."""
    exposed = {id(value) for module in (torch, torch.nn.functional) for value in list(vars(module).values())}
    for namespace in map(find_in_torch, _BINDING_NAMESPACES):
        for name in dir(namespace):
            if not name.startswith("_") and id(binding := getattr(namespace, name)) not in exposed:
                yield binding


def operator_call(
    binding: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The same call made to the binding's operator in `torch.ops.aten`, or None if no public one takes it."""
    name = binding.__name__
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    if packet is None:
        return None
    if not args and "input" in kwargs:  # The binding's word for what most schemas call `self`.
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    fitting = [overload for overload in overloads if _takes(overload._schema, len(args), set(kwargs))]
    if not fitting:
        return None
    parameters = fitting[0]._schema.arguments
    if any(parameter.name == "reduction" for parameter in parameters[len(args) :]):
        kwargs = {"reduction": 0, **kwargs}  # The binding's default, which is not the schema's.
    lengths = {parameter.name: parameter.N for parameter in parameters}
    return (
        # Where several fit, the choice depends on the types of values, which the packet sees when it is called.
        fitting[0] if len(fitting) == 1 else packet,
        tuple(_repeated(value, parameter.N) for value, parameter in zip(args, parameters, strict=False)),
        {key: _repeated(value, lengths[key]) for key, value in kwargs.items()},
    )


def _takes(schema: Any, count: int, keywords: set[str]) -> bool:
    given, rest = schema.arguments[:count], schema.arguments[count:]
    required = {parameter.name for parameter in rest if not parameter.has_default_value()}
    return (
        len(given) == count
        and not any(parameter.kwarg_only for parameter in given)
        and required <= keywords <= {parameter.name for parameter in rest}
    )


def _repeated(value: Any, length: int | None) -> Any:
    """A binding takes one integer for a list of fixed length; an operator does not always."""
    return [value] * length if length and type(value) is int else value
