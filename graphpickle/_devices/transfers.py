"""A transfer between two devices that become one must still copy, or a write to its result would reach its source."""

from typing import Any

from torch import fx

from graphpickle._devices.arguments import DEVICE_METHODS, call_to, set_argument
from graphpickle._devices.calls import Call, call_of_node, operator_behind
from graphpickle._devices.examples import Example
from graphpickle._devices.moves import Moves, numbered

# Where `copy` stands among the arguments.
_OPERATORS = {"aten.to.device": 4, "aten.to.dtype_layout": None, "aten.to.other": 3}
_AUGMENTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_WRITERS = frozenset(("operator.setitem", *(f"operator.i{name}" for name in _AUGMENTED)))


def writes_in_place(call: Call) -> bool:
    operator = operator_behind(call.name)
    name = operator.split(".")[1] if operator else call.method or ""
    is_told_to = "out" in call.kwargs or call.kwargs.get("inplace") is True
    return call.name in _WRITERS or is_told_to or name.endswith("_")


def is_transfer(call: Call) -> bool:
    return call.method in ("to", *DEVICE_METHODS) or operator_behind(call.name) in _OPERATORS


def joins_devices(call: Call, source: Any, result: Any, moves: Moves) -> bool:
    """`call` is a transfer as it was saved, and `source` and `result` are its examples, if it has any."""
    if isinstance(source, Example) and isinstance(result, Example):
        old, new = numbered(source.device), numbered(result.device)
        return old != new and numbered(moves(old)) == numbered(moves(new))
    to_host = call.method == "cpu" or any(value in ("cpu", ("cpu",)) for value in (*call.args, *call.kwargs.values()))
    return to_host and not moves.crosses("cpu") and any(new == "cpu" for _, new in moves.crossings)


def keep_copying(node: fx.Node) -> None:
    call = call_of_node(node)
    if call.method in DEVICE_METHODS:
        options = {key: value for key, value in call.kwargs.items() if key != "device"}
        device = call.argument(1, "device")
        call_to(node, f"{call.method}:{device}" if type(device) is int else device or call.method, **options)
    if call.method:
        flags = [position for position, value in enumerate(node.args) if type(value) is bool]
        set_argument(node, flags[1] if len(flags) > 1 else "copy", True)
    else:
        position = _OPERATORS[operator_behind(call.name)]  # type: ignore[index]
        set_argument(node, position if position is not None and position < len(call.args) else "copy", True)
