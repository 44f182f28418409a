"""What an operator's schema and kernels say about devices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

Overload = OpOverload
T = TypeVar("T")

_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_LAYOUT_PREFIXES = ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor")


def overloads(operator: object) -> list[OpOverload]:
    """The overloads that a call of this operator may reach, but for those that write into `out`."""
    if not isinstance(operator, OpOverloadPacket):
        return [operator] if isinstance(operator, OpOverload) else []
    every = [getattr(operator, name) for name in operator.overloads()]
    return [overload for overload in every if not any(argument.is_out for argument in overload._schema.arguments)]


@functools.cache
def parameters_of_type(operator: OpOverload, kind: str) -> list[tuple[int | None, str]]:
    """The position, if it has one, and the name of each parameter of a type such as "Device", optional or not."""
    return [
        (None if argument.kwarg_only else position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if str(argument.type) in (kind, f"Optional[{kind}]")
    ]


def makes_tensor_from_nothing(operator: OpOverload) -> bool:
    """Whether it is a factory, such as `ones`, that uses the default device when it is given none."""
    takes_tensor = any("Tensor" in str(argument.type) for argument in operator._schema.arguments)
    return not takes_tensor and (None, "device") in parameters_of_type(operator, "Device")


def bind(operator: OpOverload, args: Sequence[T], kwargs: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """The positional arguments in their order, and the keyword-only ones, with defaults filled in. Raises TypeError."""
    declared = operator._schema.arguments
    positional = [argument.name for argument in declared if not argument.kwarg_only]
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if "self" in positional and "input" in given and "input" not in positional:  # torch.<name> calls it so
        given["self"] = given.pop("input")
    values: dict[str, Any] = {arg.name: arg.default_value for arg in declared if arg.has_default_value()}
    values.update(given)
    if len(given) != len(args) + len(kwargs) or values.keys() != {argument.name for argument in declared}:
        raise TypeError(f"the arguments do not fit {operator}")
    return {name: values.pop(name) for name in positional}, values


def result_count(operator: OpOverload) -> int:
    return len(operator._schema.returns)


def converted(tensor: fx.Proxy, **options: torch.dtype | torch.device) -> fx.Proxy:
    """Tensor.to, as the operator that lowered graphs use for it."""
    return torch.ops.aten._to_copy.default(tensor, **options)


def mutates(operator: object) -> bool:
    return isinstance(operator, OpOverload) and operator._schema.is_mutable


def runs_on(operator: OpOverload, device_type: str) -> bool | None:
    """Whether the operator has a kernel for the device; None where this process cannot tell."""
    name = operator.name()
    if not torch._C._dispatch_has_kernel(name):  # arithmetic on numbers, which the dispatcher never sees
        return True
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if any(map(has, _COMPOSITE_KEYS)):
        return True
    if device_type not in ("cpu", "cuda"):
        try:
            return has(torch._C._dispatch_key_for_device(device_type)) or None
        except RuntimeError:
            return None
    keys = [prefix + device_type.upper() for prefix in _LAYOUT_PREFIXES]
    if any(map(has, keys)) or (device_type == "cpu" and has("MkldnnCPU")):
        return True
    return None if device_type == "cuda" and not torch.backends.cuda.is_built() else False


def has_sparse(device_type: str) -> bool:
    try:
        key = "Sparse" + torch._C._dispatch_key_for_device(device_type)
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_sparse_coo_tensor_with_dims_and_tensors", key)
    except RuntimeError:
        return False


def is_autocast_on(operator: OpOverload, device_type: str) -> bool:
    """Whether this backend's autocast casts the operator's inputs."""
    try:
        key = "Autocast" + torch._C._dispatch_key_for_device(device_type)
        return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    except RuntimeError:
        return False
