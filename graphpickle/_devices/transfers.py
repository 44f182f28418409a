"""A transfer between two devices that become one must still copy, or a write to its result would reach its source."""

from torch import fx

from graphpickle._devices.arguments import call_to, device_method, set_argument
from graphpickle._devices.calls import Invocation, SavedDevice, call_of_node, operator_behind, short_name
from graphpickle._devices.examples import Example, Recorded
from graphpickle._devices.moves import Moves, numbered

# Where `copy` stands among the arguments.
_OPERATORS = {"aten.to.device": 4, "aten.to.dtype_layout": None, "aten.to.other": 3}
_AUGMENTED = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_WRITERS = frozenset(("operator.setitem", *(f"operator.i{name}" for name in _AUGMENTED)))
_HOST = ("cpu", SavedDevice("cpu"))


def writes_in_place(call: Invocation) -> bool:
    name = short_name(call.name) if call.method or operator_behind(call.name) else ""
    is_told_to = "out" in call.kwargs or call.kwargs.get("inplace") is True
    return call.name in _WRITERS or is_told_to or name.endswith("_")


def is_transfer(call: Invocation) -> bool:
    return call.method == "to" or bool(device_method(call)) or operator_behind(call.name) in _OPERATORS


def joins_devices(call: Invocation, source: Recorded, result: Recorded, moves: Moves) -> bool:
    """`call` is a transfer as it was saved, and `source` and `result` are its examples, if it has any."""
    if isinstance(source, Example) and isinstance(result, Example):
        old, new = numbered(source.device), numbered(result.device)
        return old != new and numbered(moves(old)) == numbered(moves(new))
    to_host = call.method == "cpu" or any(value in _HOST for value in (*call.args, *call.kwargs.values()))
    return to_host and not moves.crosses("cpu") and any(new == "cpu" for _, new in moves.crossings)


def keep_copying(node: fx.Node) -> None:
    call = call_of_node(node)
    if kind := device_method(call):
        options = dict(node.kwargs)
        device = node.args[1] if len(node.args) > 1 else options.pop("device", None)
        call_to(node, f"{kind}:{device}" if type(device) is int else device or kind, **options)
    if call.method:
        flags = [position for position, value in enumerate(node.args) if type(value) is bool]
        set_argument(node, flags[1] if len(flags) > 1 else "copy", True)
    else:
        position = _OPERATORS[operator_behind(call.name) or ""]
        set_argument(node, position if position is not None and position < len(call.args) else "copy", True)
