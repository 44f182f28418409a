"""Copies of graphs and graph modules that keep what torch's own deep copy drops: hooks and unused attributes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from graphpickle._torch import modules
from graphpickle._torch.pytrees import TreeSpec
from graphpickle._torch.tensors import is_fake
from graphpickle._torch.transient import DERIVED_MODULE_ATTRIBUTES
from graphpickle.errors import ConversionError

_GENERATED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")


def empty_like(graph: fx.Graph) -> fx.Graph:
    """A graph with no nodes and the same calling convention. The names of the original's nodes are reserved."""
    blank = fx.Graph(tracer_cls=graph._tracer_cls, tracer_extras=graph._tracer_extras)
    blank._codegen = copy.copy(graph._codegen)
    blank._graph_namespace._used_names.update(node.name for node in graph.nodes)
    return blank


def public_annotation(node: fx.Node) -> Any:
    """Dynamo annotates the inputs of a subgraph with the class that stood for them while it traced."""
    return torch.Tensor if node.type is FakeTensor else node.type


def copy_module(root: fx.GraphModule, copy_graph: Callable[[fx.Graph], fx.Graph]) -> fx.GraphModule:
    """A deep copy in which `copy_graph` makes each graph. Metadata and fake tensors, which hold no data, are shared."""
    memo: dict[int, Any] = {}
    for module in root.modules():
        for value in (*vars(module).values(), *module._parameters.values(), *module._buffers.values()):
            if _is_shared(value):
                memo[id(value)] = value
            elif isinstance(value, torch.Tensor) and value.layout != torch.strided:
                memo[id(value)] = _copy_sparse(value)
    # The quantized layers' own deep copy drops their hooks too.
    originals = [
        module
        for module in root.modules()
        if isinstance(module, fx.GraphModule) or type(module).__module__.startswith("torch.ao.nn.")
    ]
    memo.update((id(module), _blank_twin(module)) for module in originals)
    for module in originals:
        twin = memo[id(module)]
        for name, value in vars(module).items():
            if name not in _GENERATED:
                vars(twin)[name] = _copy_attribute(name, value, memo)
        if isinstance(module, fx.GraphModule):
            if parametrized := modules.parametrized_names(module):
                modules.parametrize_class(twin, parametrized)
            modules.attach_graph(twin, copy_graph(module.graph))
    return memo[id(root)]


def _blank_twin(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, fx.GraphModule):
        return modules.new_graph_module(modules.declared_class(module), type(module).__name__)
    return object.__new__(type(module))


def _copy_attribute(name: str, value: Any, memo: dict[int, Any]) -> Any:
    if name in DERIVED_MODULE_ATTRIBUTES or isinstance(value, TreeSpec):
        return copy.copy(value) if isinstance(value, dict | list) else value
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError) as error:  # How a lock, a file or a generator refuses.
        raise ConversionError(
            f"cannot copy the module's {name!r}: {error}", remedy="Remove what holds it first."
        ) from error


def _copy_sparse(tensor: torch.Tensor) -> torch.Tensor:
    """torch's deep copy fails on the compressed layouts."""
    twin = tensor.detach().clone()
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(twin, tensor.requires_grad)
    return twin.requires_grad_(tensor.requires_grad)


def _is_shared(value: Any) -> bool:
    """True for what has no data of its own, or what torch cannot copy."""
    if isinstance(value, torch.Tensor):
        return is_fake(value) or not value.is_leaf
    if isinstance(value, torch.ScriptObject):
        return not value._has_method("__getstate__")  # type: ignore[attr-defined]
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)
