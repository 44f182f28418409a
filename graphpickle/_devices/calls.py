"""One view of a call, whether it is a row of the tables or a decoded node."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from graphpickle._devices.torch_private import names, operators
from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle._format.tables import Call, Tables
from graphpickle._targets.names import stable_name
from graphpickle._torch.operators import find_operator

OPERATOR_PREFIX = "torch.ops."
_UNKNOWN = object()  # a node, or a value that has no bearing on devices


class Named(NamedTuple):
    """A function, class or operator among the arguments in the tables."""

    name: str


class SavedDevice(NamedTuple):
    """A torch.device among the arguments in the tables."""

    text: str


class Invocation(NamedTuple):
    """What is called, and with what."""

    name: str  # the stable name of a function, "torch.Tensor.to" for a method, "" for anything else
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    @property
    def method(self) -> str | None:
        """Its name, if this is a method of a tensor and has a receiver."""
        owner, _, method = self.name.rpartition(".")
        return method if owner == "torch.Tensor" and self.args else None

    def argument(self, position: int, keyword: str, default: object = None) -> object:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


def operator_behind(name: str) -> str | None:
    """The name below torch.ops of the operator that a function of this name calls, were there one."""
    if name.startswith(OPERATOR_PREFIX):
        return name.removeprefix(OPERATOR_PREFIX)
    module, _, function = name.rpartition(".")
    return f"aten.{names.BINDINGS[module]}{function}" if module in names.BINDINGS else None


def short_name(name: str) -> str:
    """Without the module or namespace, and without the overload."""
    operator = operator_behind(name)
    return operator.split(".")[1] if operator else name.rpartition(".")[2]


def overloads_behind(name: str) -> list[operators.Overload]:
    operator = operator_behind(name)
    return operators.overloads(operator and find_operator(operator))


def call_of_node(node: fx.Node) -> Invocation:
    if node.op == "call_function":
        return Invocation(stable_name(node.target), node.args, node.kwargs)
    return Invocation(f"torch.Tensor.{node.target}" if node.op == "call_method" else "", node.args, node.kwargs)


def call_of_row(tables: Tables, row: Call) -> Invocation:
    target = _plain(tables, row.target)
    if row.op == "call_function" and isinstance(target, Named):
        name = target.name
    elif row.op == "call_method":
        name = f"torch.Tensor.{row.target}"
    else:
        return Invocation("", (), {})
    positional = tables.view_as(row.args, schema.Sequence)
    args = tuple(_plain(tables, operand) for operand in (positional.items if positional else ()))
    return Invocation(name, args, {key: _plain(tables, operand) for key, operand in tables.named(row.kwargs).items()})


def _plain(tables: Tables, operand: Operand) -> object:
    if not isinstance(operand, int):
        return operand
    match tables.view(operand):
        case schema.Const(value=value):
            return value
        case schema.Tuple() | schema.FixedList() | schema.Size() | schema.Range():
            return ()  # nothing asks what a sequence holds
        case schema.Name(dotted=dotted):
            return Named(dotted)
        case schema.Operator(name=name):
            return Named(OPERATOR_PREFIX + name)
        case schema.Device(name=name):
            return SavedDevice(name)
        case schema.Dtype(name=name):
            return vars(torch).get(name, _UNKNOWN)
    return _UNKNOWN


def device_values(tables: Tables) -> dict[int, str]:
    """Every torch.device among the values, those of the metadata included, by operand."""
    return {
        operand: schema.Device(row).name
        for operand, row in enumerate(tables.values)
        if tables.tag(operand) == schema.Device.tag
    }
