"""Autocast regions, which name a type of device and would silently stop casting on another.

A region is moved by renaming its type. Backends also differ in the operators that autocast covers, so those that are
covered on just one side of the move get casts to the dtype that they were saved with.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import cast

import torch
from torch import fx

from graphpickle._devices.arguments import is_device_text, set_argument
from graphpickle._devices.backends import backend_of
from graphpickle._devices.calls import OPERATOR_PREFIX, Invocation, call_of_node, overloads_behind
from graphpickle._devices.examples import Example, Recorded
from graphpickle._devices.moves import Moves
from graphpickle._devices.presence import AS_FAKE, require_known
from graphpickle._devices.rules.building import Translate, aten
from graphpickle._devices.torch_private.names import ENTER_AUTOCAST, EXIT_AUTOCAST
from graphpickle._devices.torch_private.operators import is_autocast_on
from graphpickle.errors import Argument, Phrase

_SWITCH, _SET_DTYPE = "torch.set_autocast_enabled", "torch.set_autocast_dtype"
# These take the type of device, the dtype and whether to cast.
_REGIONS = (ENTER_AUTOCAST, "torch.ops.higher_order.wrap_with_autocast", "torch.autocast")
_OTHERS = (_SWITCH, _SET_DTYPE, "torch.is_autocast_enabled", "torch.get_autocast_dtype")

_AFFECTED_DTYPES = ("float16", "bfloat16", "float32")
# Functions that are covered through an ATen operator of another name.
_OPERATORS = {
    "operator.matmul": "matmul",
    "operator.pow": "pow",
    "torch.nn.functional.cross_entropy": "cross_entropy_loss",
    "torch.nn.functional.normalize": "norm",
}
_PROMOTE_ANYWAY = ("aten.cat.", "aten.stack.")


def autocast_kind(call: Invocation) -> str | None:
    """The type of device whose autocast state the call reads or sets."""
    kind = call.argument(0, "device_type") if call.name in _REGIONS or call.name in _OTHERS else None
    return kind if is_device_text(kind) else None


def turns_on(call: Invocation) -> bool:
    if call.name == _SWITCH:
        return call.argument(1, "enabled") is not False
    return call.name in _REGIONS and call.argument(2, "enabled", True) is not False


def autocast_problem(call: Invocation, moves: Moves, kinds_turned_on: set[str]) -> str | None:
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
            return Phrase(
                f"this {kind} autocast region had no effect on {source} tensors, and would now act on them; ",
                "to accept that, pass ",
                Argument("device", {source: kind, kind: kind}),
            )
        return None
    (new,) = new_kinds
    dtype = call.argument(1, "dtype") if call.name in _REGIONS else None
    if turns_on(call) and not _has_autocast(new):
        return Phrase(f"{new} has no autocast; for shapes and dtypes alone, pass ", AS_FAKE, " and a device that has")
    if turns_on(call) and not backend_of(new).autocast_widens and dtype in (torch.float32, torch.float64):
        return f"autocast on {new} cannot cast to {dtype}"
    return None


def _has_autocast(kind: str) -> bool:
    require_known(kind)
    return torch.amp.is_autocast_available(kind)


def move_autocast(nodes: Iterable[fx.Node], moves: Moves) -> None:
    """`nodes` are in their graph's order. Types differ in their default dtype, so the saved one is spelled out."""
    regions: dict[fx.Node | None, tuple[str, torch.dtype]] = {}  # those that are open
    for node in nodes:
        call = call_of_node(node)
        if call.name == EXIT_AUTOCAST:
            regions.pop(next(iter(node.all_input_nodes), None), None)
        kind = autocast_kind(call)
        if kind is None:
            continue
        (new,) = moves.new_kinds(kind)
        if new == kind or not _has_autocast(new):
            continue
        set_argument(node, 0 if call.args else "device_type", new)
        if call.name not in _REGIONS:
            continue
        dtype = call.argument(1, "dtype")
        if dtype is None:
            innermost = dict(regions.values())
            dtype = innermost.get(kind, backend_of(kind).autocast_dtype)
            _set_dtype(node, dtype)
        if call.name == ENTER_AUTOCAST:
            regions[node] = kind, cast(torch.dtype, dtype)


def _set_dtype(region: fx.Node, dtype: torch.dtype) -> None:
    if len(region.args) == 1:  # by position, since the function that enters a region takes no keywords
        region.args = (*region.args, dtype)
        region.kwargs = {key: value for key, value in region.kwargs.items() if key != "dtype"}
    else:
        set_argument(region, 1 if region.args else "dtype", dtype)


def concerns_autocast(call: Invocation) -> bool:
    return call.name == EXIT_AUTOCAST or autocast_kind(call) is not None


def is_covered(call: Invocation, kind: str) -> bool:
    """Whether autocast handles the call on this type of device."""
    operator = _OPERATORS.get(call.name, call.method)
    overloads = overloads_behind(f"{OPERATOR_PREFIX}aten.{operator}" if operator else call.name)
    return any(
        is_autocast_on(overload, kind) for overload in overloads if not str(overload).startswith(_PROMOTE_ANYWAY)
    )


def with_saved_dtype(
    node: fx.Node, examples: Mapping[fx.Node, Recorded], repeat: Callable[..., fx.Proxy], *, was_covered: bool
) -> Translate | None:
    """A rule that makes the casts which autocast no longer makes, or undoes the one that it now makes; or None."""
    saved = _affected_dtype(examples.get(node))
    if saved is None:
        return None
    dtype = getattr(torch, saved)
    if not was_covered:
        return lambda *args, **kwargs: aten.to.dtype(repeat(*args, **kwargs), dtype)
    others = {used for used in node.all_input_nodes if _affected_dtype(examples.get(used)) not in (None, saved)}

    def convert(value: object) -> fx.node.Argument:
        is_other = isinstance(value, fx.Proxy) and value.node in others
        return aten.to.dtype(value, dtype) if is_other else cast(fx.node.Argument, value)

    def rule(*args: fx.node.Argument, **kwargs: fx.node.Argument) -> fx.Proxy:
        args, kwargs = fx.node.map_aggregate((args, kwargs), convert)
        return repeat(*args, **kwargs)

    return rule if others else None


def _affected_dtype(recorded: Recorded) -> str | None:
    return recorded.dtype if isinstance(recorded, Example) and recorded.dtype in _AFFECTED_DTYPES else None
