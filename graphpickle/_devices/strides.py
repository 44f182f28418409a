"""Keeping the saved strides. Tracing drops a `.contiguous()` that did nothing, so later views depend on them."""

import math
from typing import Any

from torch import fx

from graphpickle._devices.calls import call_of_node, operator_behind
from graphpickle._devices.examples import Example, flattened
from graphpickle._devices.rules.building import LaidOut, StandIn, Value, aten, in_order
from graphpickle._format.validate.tensors import elements_reached

# Every backend has these, and lays their results out in its own way: always, or if some tensor is not contiguous.
_ALWAYS_VARYING = ("scaled_dot_product_attention", "_linalg_svd", "linalg_svd", "svd", "fft_", "_fft_", "stft")
_SOMETIMES_VARYING = (
    "conv", "_conv", "batch_norm", "native_batch_norm", "_native_batch_norm", "group_norm", "native_group_norm",
    "instance_norm", "rms_norm", "pixel_", "channel_shuffle", "upsample_", "interpolate", "max_pool", "avg_pool",
    "adaptive_", "_adaptive_", "reflection_pad", "replication_pad", "pad", "roll",
)  # fmt: skip
_NEEDS_STRIDES = ("view", "_unsafe_view", "as_strided", "_reshape_alias", "stride", "sym_stride")
_FORGETS_STRIDES = frozenset(("contiguous", "linear", "matmul", "mm", "bmm", "addmm"))


def with_saved_strides(result: Value | LaidOut | StandIn, example: Any) -> Value:
    if isinstance(result, StandIn):
        return result.made(example)
    value, like = result if isinstance(result, LaidOut) else (result, None)
    if not isinstance(value, fx.Proxy):
        return value
    if isinstance(example, Example) and example.order is not None:
        if 0 in example.shape or not example.shape:
            return value
        if _has_gaps(example):
            reach = elements_reached(example.shape, example.stride, example.offset)
            memory = aten.new_zeros.default(value, [reach])
            return aten.copy.default(aten.as_strided.default(memory, *map(list, example[2:4]), example.offset), value)
        return in_order(value, example.order)
    if isinstance(like, fx.Proxy):
        return aten.copy.default(aten.empty_like.default(like), value)
    return value if like is None else in_order(value, like)


def _has_gaps(example: Example) -> bool:
    if min(*example.shape, *example.stride, example.offset) < 0:  # symbolic
        return False
    return 0 not in example.stride and elements_reached(*example[2:5]) > math.prod(example.shape)


def _short_name(name: str) -> str:
    operator = operator_behind(name)
    return operator.split(".")[1] if operator else name.rpartition(".")[2]


def may_vary(name: str) -> bool:
    is_torchs = (operator_behind(name) or "").startswith("aten.")
    return is_torchs and _short_name(name).startswith(_ALWAYS_VARYING + _SOMETIMES_VARYING)


def could_differ(node: fx.Node, examples: dict[fx.Node, Any]) -> bool:
    """For a node whose strides may vary: whether they could, given the saved ones."""
    results = flattened(examples.get(node))
    name = _short_name(call_of_node(node).name)
    if not results or name.endswith("_") or "out" in node.kwargs:
        return False
    involved = results + [example for used in node.all_input_nodes for example in flattened(examples.get(used))]
    return name.startswith(_ALWAYS_VARYING) or not all(example.is_contiguous for example in involved)


def observed(nodes: list[fx.Node], names: list[str]) -> set[fx.Node]:
    """The nodes whose strides a later node could depend on: views keep them, and pointwise operators imitate them."""
    found: set[fx.Node] = set()
    for node, name in zip(reversed(nodes), map(_short_name, reversed(names)), strict=True):
        if name.startswith(_NEEDS_STRIDES) or (node in found and name not in _FORGETS_STRIDES):
            found.update(node.all_input_nodes)
    return found
