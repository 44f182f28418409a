"""Autocast regions, which name a type of device and would silently stop casting on another."""

from collections.abc import Iterable

import torch
from torch import fx

from graphpickle._devices.arguments import is_device_text, set_argument
from graphpickle._devices.calls import Call, call_of_node
from graphpickle._devices.moves import Moves
from graphpickle._devices.presence import require_known

_ENTER, _EXIT = "torch.amp.autocast_mode._enter_autocast", "torch.amp.autocast_mode._exit_autocast"
_SWITCH, _SET_DTYPE = "torch.set_autocast_enabled", "torch.set_autocast_dtype"
# These take the type of device, the dtype and whether to cast.
_REGIONS = (_ENTER, "torch.ops.higher_order.wrap_with_autocast", "torch.autocast")
_OTHERS = (_SWITCH, _SET_DTYPE, "torch.is_autocast_enabled", "torch.get_autocast_dtype")


def autocast_kind(call: Call) -> str | None:
    """The type of device whose autocast state the call reads or sets."""
    kind = call.argument(0, "device_type") if call.name in _REGIONS or call.name in _OTHERS else None
    return kind if is_device_text(kind) else None


def turns_on(call: Call) -> bool:
    if call.name == _SWITCH:
        return call.argument(1, "enabled") is not False
    return call.name in _REGIONS and call.argument(2, "enabled", True) is not False


def autocast_problem(call: Call, moves: Moves, kinds_turned_on: set[str]) -> str | None:
    kind = autocast_kind(call)
    if kind is None:
        return None
    new_kinds = moves.new_kinds(kind)
    if len(new_kinds) > 1:
        return f"it sets autocast for every {kind} device, and those now differ in type"
    arrivals = {old for old, new in moves.crossings if new == kind}
    if new_kinds == {kind}:
        if arrivals and kind not in moves.named_kinds and (turns_on(call) or arrivals & kinds_turned_on):
            source = min(arrivals)
            return (
                f"this {kind} autocast region had no effect on {source} tensors, and would now act on them; "
                f'to accept that, pass device={{"{source}": "{kind}", "{kind}": "{kind}"}}'
            )
        return None
    (new,) = new_kinds
    dtype = call.argument(1, "dtype") if call.name in _REGIONS else None
    if turns_on(call) and not _has_autocast(new):
        return f"{new} has no autocast; for shapes and dtypes alone, pass fake=True and a device that has"
    if turns_on(call) and new != "cuda" and dtype in (torch.float32, torch.float64):
        return f"autocast on {new} cannot cast to {dtype}"
    return None


def _has_autocast(kind: str) -> bool:
    require_known(kind)
    return torch.amp.is_autocast_available(kind)


def move_autocast(nodes: Iterable[fx.Node], moves: Moves) -> None:
    """`nodes` are in their graph's order. Types differ in their default dtype, so the saved one is spelled out."""
    regions: dict[fx.Node, tuple[str, torch.dtype]] = {}  # those that are open
    for node in nodes:
        call = call_of_node(node)
        if call.name == _EXIT:
            regions.pop(call.args[0], None)
        kind = autocast_kind(call)
        if kind is None:
            continue
        (new,) = moves.new_kinds(kind)
        if new == kind or not _has_autocast(new):
            continue
        set_argument(node, 0 if call.args else "device_type", new)
        if call.name in _REGIONS:
            dtype = call.argument(1, "dtype")
            if dtype is None:
                default = torch.bfloat16 if kind == "cpu" else torch.float16
                dtype = dict(regions.values()).get(kind, default)
                if len(call.args) == 1:  # _enter_autocast takes no keywords
                    node.args = (*node.args, dtype)
                    node.kwargs = {key: value for key, value in node.kwargs.items() if key != "dtype"}
                else:
                    set_argument(node, 1 if call.args else "dtype", dtype)
            if call.name == _ENTER:
                regions[node] = kind, dtype


def concerns_autocast(call: Call) -> bool:
    return call.name == _EXIT or autocast_kind(call) is not None
