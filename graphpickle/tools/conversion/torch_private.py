"""Exporting a GraphModule with the inputs that it was captured with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils import _pytree as pytree

from graphpickle._torch.codegen import tree_specs
from graphpickle._torch.tensors import is_fake


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any


def recorded_inputs(gm: fx.GraphModule, examples: Sequence[Any] | None) -> Inputs | None:
    """The examples, or zeros like what the placeholders record. Sizes that are symbolic there stay dynamic."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    recorded = [_recorded(node) for node in placeholders]
    if examples is None:
        if any(value is NotImplemented for value in recorded):
            return None
        spec = tree_specs(gm.graph).get("_in_spec")
        values = recorded if spec is None else pytree.tree_unflatten(recorded, spec)
        has_keywords = spec is not None and [type(part) for part in values] == [tuple, dict]
        args, kwargs = values if has_keywords else (values, {})
    else:
        args, kwargs = examples, {}
    leaves, shape = pytree.tree_flatten((*args, *kwargs.values()))
    dynamic = [_dynamic_sizes(value) for value in (recorded if len(recorded) == len(leaves) else leaves)]
    args, kwargs = pytree.tree_map(_concrete, (tuple(args), kwargs))
    return Inputs(args, kwargs, pytree.tree_unflatten(dynamic, shape) if any(dynamic) else None)


def export_again(gm: fx.GraphModule, inputs: Inputs) -> ExportedProgram:
    return torch.export.export(gm, inputs.args, inputs.kwargs, dynamic_shapes=inputs.dynamic_shapes, strict=False)


def _recorded(node: fx.Node) -> Any:
    for key in ("val", "example_value"):
        if key in node.meta:
            return node.meta[key]
    described = node.meta.get("tensor_meta")
    if isinstance(described, TensorMetadata):
        return torch.zeros(tuple(map(int, described.shape)), device="cpu", dtype=described.dtype)
    return node.args[0] if node.args else NotImplemented


def _dynamic_sizes(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return {dim: _dimension(size) for dim, size in enumerate(value.shape) if isinstance(size, torch.SymInt)} or None
    return _dimension(value) if isinstance(value, torch.SymInt) else None


def _dimension(size: Any) -> Any:
    """With the bounds of the capture, outside which the graph may compute something else than the model."""
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    least, most = (int(end) if end.is_Integer and end >= 0 else None for end in (bounds.lower, bounds.upper))
    return Dim.AUTO(min=least, max=most)


def _concrete(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value.node.hint
    if isinstance(value, torch.Tensor) and is_fake(value):
        return torch.zeros([_concrete(size) for size in value.shape], dtype=value.dtype, device=value.device)
    return value
