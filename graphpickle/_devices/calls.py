"""One view of a call, whether it is a row of the tables or a decoded node."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from graphpickle._devices.torch_private import device_operators
from graphpickle._format import tables as rows
from graphpickle._format.tables import Operand, Tables
from graphpickle._targets.names import stable_name
from graphpickle._torch.operators import find_operator

OPERATOR_PREFIX = "torch.ops."
# Where torch's functions bear the names of the ATen operators that they call.
_BINDINGS = {"torch": "", "torch._C._VariableFunctions": "", "torch._C._nn": "", "torch.nn.functional": ""}
_BINDINGS |= {"torch.fft": "fft_", "torch.linalg": "linalg_"}
_UNKNOWN = object()  # a node, or a value that has no bearing on devices


class Named(NamedTuple):
    """A function, class or operator among the arguments in the tables."""

    name: str


class SavedDevice(NamedTuple):
    """A torch.device among the arguments in the tables."""

    text: str


class Call(NamedTuple):
    name: str  # the stable name of a function, "torch.Tensor.to" for a method, "" for anything else
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def method(self) -> str | None:
        owner, _, method = self.name.rpartition(".")
        return method if owner == "torch.Tensor" else None

    def argument(self, position: int | None, keyword: str, default: Any = None) -> Any:
        has_position = position is not None and position < len(self.args)
        return self.args[position] if has_position else self.kwargs.get(keyword, default)  # type: ignore[index]


def operator_behind(name: str) -> str | None:
    """The name below torch.ops of the operator that a function of this name calls, were there one."""
    if name.startswith(OPERATOR_PREFIX):
        return name.removeprefix(OPERATOR_PREFIX)
    module, _, function = name.rpartition(".")
    return f"aten.{_BINDINGS[module]}{function}" if module in _BINDINGS else None


def overloads_behind(name: str) -> list[Any]:
    operator = operator_behind(name)
    return device_operators.overloads(operator and find_operator(operator))


def call_of_node(node: fx.Node) -> Call:
    return Call(_name(node.op, node.target, stable_name), node.args, node.kwargs)


def calls_in(tables: Tables) -> list[Call]:
    def call_of(row: rows.Call) -> Call:
        name = _name(row.op, row.target, lambda target: _plain(tables, target).name)
        if not name:
            return Call("", (), {})
        flat = [_plain(tables, operand) for operand in tables.items(row.kwargs)]
        return Call(name, _plain(tables, row.args), dict(zip(flat[::2], flat[1::2], strict=True)))

    return list(map(call_of, tables.calls))


def _name(op: str, target: Any, function_name: Callable[[Any], str]) -> str:
    if op == "call_function":
        return function_name(target)
    return f"torch.Tensor.{target}" if op == "call_method" else ""


def _plain(tables: Tables, operand: Operand) -> Any:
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
