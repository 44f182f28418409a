"""One view of a call, whether it is a row of the tables or a decoded node."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from graphpickle._devices.torch_private import names, operators
from graphpickle._format import tables as rows
from graphpickle._format.tables import Operand, Tables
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
        owner, _, method = self.name.rpartition(".")
        return method if owner == "torch.Tensor" else None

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


def call_of_row(tables: Tables, row: rows.Call) -> Invocation:
    target = _plain(tables, row.target)
    if row.op == "call_function" and isinstance(target, Named):
        name = target.name
    elif row.op == "call_method":
        name = f"torch.Tensor.{row.target}"
    else:
        return Invocation("", (), {})
    args = tuple(_plain(tables, operand) for operand in tables.items(row.args))
    flat = [_plain(tables, operand) for operand in tables.items(row.kwargs)]
    return Invocation(name, args, dict(zip(map(str, flat[::2]), flat[1::2], strict=True)))


def _plain(tables: Tables, operand: Operand) -> object:
    tag, items = tables.tag(operand), tables.items(operand)
    if tag in (None, "const"):
        return tables.constant(operand)
    if tag in ("tuple", "fixed_list", "size"):
        return tuple(_plain(tables, item) for item in items)
    if tag == "range":
        return range(0)  # only its type is asked for
    if tag in ("name", "operator"):
        return Named(".".join(items) if tag == "name" else OPERATOR_PREFIX + items[0])
    if tag == "device":
        return SavedDevice(items[0])
    return vars(torch).get(items[0], _UNKNOWN) if tag == "dtype" else _UNKNOWN
