"""Keeping the saved strides. Tracing drops a `.contiguous()` that did nothing, so later views depend on them."""

import math
from collections.abc import Mapping

from torch import fx

from graphpickle._devices.calls import call_of_node, operator_behind, short_name
from graphpickle._devices.examples import Example, Recorded, flattened
from graphpickle._devices.rules.building import LaidOut, Result, StandIn, aten, in_order
from graphpickle._devices.torch_private.names import ALWAYS_VARYING_STRIDES, READING_STRIDES, SOMETIMES_VARYING_STRIDES
from graphpickle._format.validate.tensors import elements_reached

_FORGETS_STRIDES = frozenset(("contiguous", "linear", "matmul", "mm", "bmm", "addmm"))


def with_saved_strides(result: Result, example: Recorded) -> Result:
    if isinstance(result, StandIn):
        return result.made(example)
    value, like = (result.value, result.like) if isinstance(result, LaidOut) else (result, None)
    if not isinstance(value, fx.Proxy):
        return value
    if isinstance(example, Example) and example.order is not None:
        if 0 in example.shape or not example.shape:
            return value
        if _has_gaps(example):
            reach = elements_reached(example.shape, example.stride, example.offset)
            memory = aten.new_zeros.default(value, [reach])
            view = aten.as_strided.default(memory, list(example.shape), list(example.stride), example.offset)
            return aten.copy.default(view, value)
        return in_order(value, example.order)
    if isinstance(like, fx.Proxy):
        return aten.copy.default(aten.empty_like.default(like), value)
    return value if like is None else in_order(value, like)


def _has_gaps(example: Example) -> bool:
    if min(*example.shape, *example.stride, example.offset) < 0:  # symbolic
        return False
    reach = elements_reached(example.shape, example.stride, example.offset)
    return 0 not in example.stride and reach > math.prod(example.shape)


def may_vary(name: str) -> bool:
    is_torchs = (operator_behind(name) or "").startswith("aten.")
    return is_torchs and short_name(name).startswith(ALWAYS_VARYING_STRIDES + SOMETIMES_VARYING_STRIDES)


def could_differ(node: fx.Node, examples: Mapping[fx.Node, Recorded]) -> bool:
    """For a node whose strides may vary: whether they could, given the saved ones."""
    results = flattened(examples.get(node))
    name = short_name(call_of_node(node).name)
    if not results or name.endswith("_") or "out" in node.kwargs:
        return False
    involved = results + [example for used in node.all_input_nodes for example in flattened(examples.get(used))]
    return name.startswith(ALWAYS_VARYING_STRIDES) or not all(example.is_contiguous for example in involved)


def observed(nodes: list[fx.Node], names: list[str]) -> set[fx.Node]:
    """The nodes whose strides a later node could depend on: views keep them, and pointwise operators imitate them."""
    found: set[fx.Node] = set()
    for node, name in zip(reversed(nodes), map(short_name, reversed(names)), strict=True):
        if name.startswith(READING_STRIDES) or (node in found and name not in _FORGETS_STRIDES):
            found.update(node.all_input_nodes)
    return found
