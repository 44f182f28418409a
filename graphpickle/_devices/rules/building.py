"""What rules are written with. A rule runs on FX proxies, so each operator that it calls becomes a node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from graphpickle._devices.examples import Example
from graphpickle._torch.operators import find_operator

aten = torch.ops.aten
Value = Any  # a proxy of a tensor or of a size, or a constant


class Builder(fx.proxy.GraphAppendingTracer):
    """Records the nodes that one rule adds."""

    def __init__(self, graph: fx.Graph, examples: dict[fx.Node, Any], destination: str) -> None:
        super().__init__(graph)
        self.examples, self.destination = examples, destination
        self.made: list[fx.Node] = []

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: Any = None, type_expr: Any = None
    ) -> Any:
        self.made.append(self.graph.create_node(kind, target, args, kwargs, name, type_expr))
        return self.made[-1]


class LaidOut(NamedTuple):
    """A result, and how the original operator lays it out. That serves where no strides were saved."""

    value: Value
    like: Value | tuple[int, ...]  # a tensor of the same shape, or the dimensions, outermost in memory first


class StandIn(NamedTuple):
    """Zeros, for a result that only the original backend's own kernels would read. A saved shape and dtype win."""

    near: Value  # a tensor on the right device
    shape: Sequence[Value] = (0,)
    dtype: torch.dtype | None = None

    def made(self, example: Any = None) -> Value:
        if isinstance(example, Example) and min(example.shape, default=0) >= 0:
            return aten.new_zeros.default(self.near, list(example.shape), dtype=getattr(torch, example.dtype))
        return aten.new_zeros.default(self.near, list(self.shape), dtype=self.dtype)


def private(name: str) -> Any:
    """An ATen operator that has no public name."""
    return find_operator(f"aten.{name}" if "." in name else f"aten.{name}.default")


def saved(tensor: Value) -> Example | None:
    """What the payload recorded of an argument of the rule."""
    builder = getattr(tensor, "tracer", None)
    example = builder.examples.get(tensor.node) if isinstance(builder, Builder) else None
    return example if isinstance(example, Example) else None


def size(tensor: Value, dim: int) -> Value:
    """A number where the saved size is one. Otherwise it is asked of the tensor when the graph runs."""
    example = saved(tensor)
    return example.shape[dim] if example and example.shape[dim] >= 0 else aten.sym_size.int(tensor, dim)


def same_size(a: Value, b: Value, dim: int) -> bool:
    """Whether the sizes are known to be equal."""
    first, second = saved(a), saved(b)
    return first is not None and second is not None and first.shape[dim] == second.shape[dim]


def cast(tensor: Value, dtype: torch.dtype) -> Value:
    return private("_to_copy")(tensor, dtype=dtype)


def widened(tensor: Value) -> Value:
    """In the precision that kernels accumulate in: float32, or float64 for float64."""
    if saved(tensor) is None:  # type promotion does it, whatever the dtype turns out to be
        return aten.mul.Tensor(tensor, aten.new_ones.default(tensor, [1], dtype=torch.float32))
    return tensor if _is_wide(tensor) else cast(tensor, torch.float32)


def cast_like(tensor: Value, model: Value) -> Value:
    """Undoes `widened`."""
    return tensor if _is_wide(model) else aten.type_as.default(tensor, model)


def _is_wide(tensor: Value) -> bool:
    example = saved(tensor)
    return example is not None and example.dtype in ("float32", "float64")


def in_order(tensor: Value, order: Sequence[int]) -> Value:
    """The same values, dense in memory with these dimensions outermost first. Copies only if it has to."""
    if list(order) == sorted(order):
        return aten.contiguous.default(tensor)
    dense = aten.contiguous.default(aten.permute.default(tensor, list(order)))
    return aten.permute.default(dense, sorted(range(len(order)), key=order.__getitem__))


def total(*terms: Value) -> Value:
    """The sum of the terms that are not None."""
    result, *others = [term for term in terms if term is not None]
    for term in others:
        result = aten.add.Tensor(result, term)
    return result
