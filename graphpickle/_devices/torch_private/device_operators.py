"""What an operator's schema and kernels say about devices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

_COMPOSITE_KEYS = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_LAYOUT_PREFIXES = ("", "Sparse", "SparseCsr", "Quantized", "NestedTensor")


def overloads(operator: Any) -> list[OpOverload]:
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


def bind(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every argument, with defaults filled in: by position, but for the keyword-only ones. Raises TypeError."""
    declared = operator._schema.arguments
    positional = [argument.name for argument in declared if not argument.kwarg_only]
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    if "self" in positional and "input" in given and "input" not in positional:  # torch.<name> calls it so
        given["self"] = given.pop("input")
    values = {argument.name: argument.default_value for argument in declared if argument.has_default_value()} | given
    if len(given) != len(args) + len(kwargs) or values.keys() != {argument.name for argument in declared}:
        raise TypeError(f"the arguments do not fit {operator}")
    return [values.pop(name) for name in positional], values


def result_count(operator: OpOverload) -> int:
    return len(operator._schema.returns)


def mutates(operator: Any) -> bool:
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
    keys = [prefix + device_type.upper() for prefix in _LAYOUT_PREFIXES] + ["MkldnnCPU"] * (device_type == "cpu")
    if any(map(has, keys)):
        return True
    return None if device_type == "cuda" and not torch.backends.cuda.is_built() else False


def has_sparse(device_type: str) -> bool:
    if device_type in ("cpu", "cuda", "meta"):
        return True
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
