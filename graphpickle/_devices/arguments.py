"""Devices that a call names by a string, an index, a method or a legacy tensor type, or takes by default."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import torch
from torch import fx
from torch.fx.node import Argument

from graphpickle._devices.backends import BACKENDS, is_accelerator, kind_of
from graphpickle._devices.calls import (
    OPERATOR_PREFIX,
    Invocation,
    Named,
    call_of_node,
    operator_behind,
    overloads_behind,
)
from graphpickle._devices.moves import Moves
from graphpickle._devices.torch_private import operators
from graphpickle._format.validate.values import DEVICE

LEGACY_TYPE = re.compile(r"torch\.(?:([a-z]+)\.)?(\w+)Tensor")
_LEGACY_DTYPES = {
    "BFloat16": torch.bfloat16, "Bool": torch.bool, "Byte": torch.uint8, "Char": torch.int8, "Double": torch.float64,
    "Float": torch.float32, "Half": torch.float16, "Int": torch.int32, "Long": torch.int64, "Short": torch.int16,
}  # fmt: skip
# Where a device may stand in the functions that have no schema to say so.
_POSITIONS = {"torch.Tensor.to": 1, "torch.device": 0}
_CONVERTERS = ("torch.as_tensor", "torch.asarray")


class LegacyType(NamedTuple):
    kind: str
    dtype: torch.dtype


def device_method(call: Invocation) -> str | None:
    """The type of device, if the call is a method such as x.cuda()."""
    backend = BACKENDS.get(call.method or "")
    return backend.kind if backend and backend.has_method else None


def _is_index(value: object) -> bool:
    return type(value) is int and 0 <= value < 128


def is_device_text(value: object) -> TypeGuard[str]:
    return type(value) is str and DEVICE.fullmatch(value) is not None


def legacy_type(value: object) -> LegacyType | None:
    """The device and dtype that a type such as torch.cuda.FloatTensor, or its name, stands for."""
    if isinstance(value, type):
        value = f"{value.__module__}.{value.__name__}"
    name = value.name if isinstance(value, Named) else value
    match = LEGACY_TYPE.fullmatch(name) if type(name) is str else None
    if match is None or match[1] == "sparse" or match[2] not in _LEGACY_DTYPES:
        return None
    return LegacyType(match[1] or "cpu", _LEGACY_DTYPES[match[2]])


def _spelled(call: Invocation, accelerator: str) -> Iterator[tuple[int | str, str]]:
    """The position or keyword of each argument that is a device in words or an index, and that device."""
    # A custom operator may have a parameter named device that is mere text.
    keys = set() if call.name.startswith(OPERATOR_PREFIX) else {"device", _POSITIONS.get(call.name)}
    for overload in overloads_behind(call.name):
        keys.update(key for pair in operators.parameters_of_type(overload, "Device") for key in pair)
    given: list[tuple[int | str, object]] = [*enumerate(call.args), *call.kwargs.items()]
    for key, value in given:
        if key in keys and is_device_text(value):
            index = call.argument(1, "index") if call.name == "torch.device" else None
            yield key, f"{value}:{index}" if type(index) is int else value
        elif key in keys and _is_index(value) and _takes_an_index(call, key):
            yield key, f"{accelerator}:{value}"


def _takes_an_index(call: Invocation, key: int | str) -> bool:
    """In a function of the user's, or in one overload of several, a number may mean anything."""
    is_torchs = call.name.startswith("torch.")
    return is_torchs and (key == "device" or call.name in _POSITIONS or len(overloads_behind(call.name)) == 1)


def _implied(call: Invocation) -> str | None:
    """The device that the method itself names."""
    if kind := device_method(call):
        given = call.argument(1, "device")
        if is_device_text(given):
            return given
        return f"{kind}:{given}" if _is_index(given) else kind
    legacy = legacy_type(call.argument(1, "dtype")) if call.method == "type" else None
    return legacy.kind if legacy else None


def named_devices(call: Invocation, accelerator: str) -> list[str]:
    """`accelerator` is the type of device that a bare index stood for."""
    implied = _implied(call)
    return [implied] if implied else [device for _, device in _spelled(call, accelerator)]


def uses_default_device(call: Invocation) -> bool:
    """Whether the call makes a tensor on the CPU only because it names no device."""
    if call.kwargs.get("device") is not None or call.kwargs.get("out") is not None:
        return False
    if call.name in _CONVERTERS:  # a tensor stays where it is
        return isinstance(call.argument(0, "data"), tuple | list | range | int | float | complex)
    if operator_behind(call.name) == "aten.normal":  # its other overloads take tensors, and no device
        return call.argument(2, "size") is not None
    if call.name == "torch.tensor" or call.name.startswith("torch.signal.windows."):
        return True
    return any(map(operators.makes_tensor_from_nothing, overloads_behind(call.name)))


def move_arguments(node: fx.Node, moves: Moves, accelerator: str) -> None:
    """Its torch.device arguments have been moved on the tables already."""
    call = call_of_node(node)
    if implied := _implied(call):
        _move_method(node, call, implied, moves(implied))
        return
    for key, device in _spelled(call, accelerator):
        if moves(device) == device:
            continue
        if call.name == "torch.device":
            node.args, node.kwargs = (moves(device),), {}
        else:
            set_argument(node, key, moves(device))
    if moves.crosses("cpu") and uses_default_device(call):
        is_operator = call.name.startswith(OPERATOR_PREFIX)
        node.update_kwarg("device", torch.device(moves("cpu")) if is_operator else moves("cpu"))
    # Only host memory can be pinned, and only for an accelerator.
    if pins_memory(call) and any(old == "cpu" or not is_accelerator(new) for old, new in moves.crossings):
        if call.method == "pin_memory":
            call_to(node, copy=True)
        else:
            node.update_kwarg("pin_memory", False)


def pins_memory(call: Invocation) -> bool:
    return call.method == "pin_memory" or call.kwargs.get("pin_memory") is True


def set_argument(node: fx.Node, key: int | str, value: Argument) -> None:
    if isinstance(key, int):
        node.update_arg(key, value)
    else:
        node.update_kwarg(key, value)


def call_to(node: fx.Node, *args: Argument, **kwargs: Argument) -> None:
    """Make the node a call of Tensor.to on the same tensor."""
    node.target = "to" if node.op == "call_method" else torch.Tensor.to
    node.args, node.kwargs = (node.args[0], *args), kwargs


def _move_method(node: fx.Node, call: Invocation, old: str, new: str) -> None:
    options = {key: value for key, value in node.kwargs.items() if key not in ("device", "dtype")}
    if len(node.args) > 2:
        options["non_blocking"] = node.args[2]
    given = call.argument(1, "device")
    if call.method == "type":
        if new != old and (legacy := legacy_type(call.argument(1, "dtype"))):
            call_to(node, new, legacy.dtype, **options)
    elif isinstance(given, torch.device):
        if given.type != call.method:
            call_to(node, given, **options)
    elif kind_of(new) != call.method:
        call_to(node, new, **options)
    elif new != old and not isinstance(given, fx.Node):  # x.cuda(y.device) follows y by itself
        set_argument(node, 1 if len(call.args) > 1 else "device", new)
