"""What the cache needs to know of tensors, operators and modules."""

import contextlib
import hashlib
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from graphpickle._torch.hooks import HOOK_TABLES
from graphpickle.cache.keys import Uncacheable

DYNAMO_NOTES = frozenset({"_compiled_call_impl", "_is_torch_compile", "_torchdynamo_wrapper_id"})
"""Attributes that come and go as something is compiled, without changing what it computes."""
CLASS_COUNTERS = ("_autograd_function_id",)
STATIC_ADDRESS = "_dynamo_static_input_type"

_OWN_WEIGHTS = ("_flat_weights", "_flat_weight_refs")
_DYNAMO_GLOBAL = re.compile(r"_\d+_c\d+")


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Look at real tensors in the middle of a trace without being traced."""
    with torch._C.DisableTorchFunction():
        tracing = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        with _disable_current_modes() if tracing else contextlib.nullcontext():
            yield


def is_torch_type(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "torch"


def is_binding(owner: object) -> bool:
    """Whether this is what pybind11 keeps as the `__self__` of a plain function."""
    return type(owner).__name__.startswith(("PyCapsule", "pybind11"))


def tensor_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All but sizes and strides. The dispatch keys tell layouts, conjugate views and inference tensors apart."""
    return tensor.dtype, tensor.device, tensor.requires_grad, torch._C._dispatch_keys(tensor).raw_repr()


def tensor_geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise Uncacheable("a nested or sparse tensor is involved")
    return tuple(tensor.shape), tensor.stride()


def inner_tensors(tensor: torch.Tensor) -> tuple[dict[str, Any], Any]:
    """The parts and the metadata of a wrapper subclass."""
    if not is_traceable_wrapper_subclass(tensor):
        return {}, None
    names, metadata = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, metadata


def tensor_outline(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a tensor is besides its type and the values of its elements."""
    inner, metadata = inner_tensors(tensor)
    own = {name: value for name, value in vars(tensor).items() if not is_mark(name) and name not in inner}
    autograd = ((tensor.grad, tensor.grad_dtype) if tensor.is_leaf else None, len(tensor._backward_hooks or ()))
    view = (*tensor_geometry(tensor), tensor.storage_offset())
    return *tensor_kind(tensor), *view, autograd, shape_marks(tensor), inner, metadata, own


def tensor_content(tensor: torch.Tensor) -> bytes:
    """A digest of the elements. Those of a wrapper subclass are in its inner tensors."""
    if isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_quantized:
        raise Uncacheable("the trace can read a fake or quantized tensor")
    if tensor.is_meta or is_traceable_wrapper_subclass(tensor):
        return b""
    with outside_modes():
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        flat.view(tensor.shape).copy_(tensor.detach())
        return hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def shape_marks(tensor: torch.Tensor) -> tuple[str, ...]:
    """What `mark_dynamic` and its relatives have asked for."""
    marks = []
    for name, mark in sorted(vars(tensor).items()):
        if is_mark(name) and name != STATIC_ADDRESS and mark:
            if isinstance(mark, dict | set):
                mark = sorted(map(repr, mark.items() if isinstance(mark, dict) else mark))
            marks.append(f"{name} {mark}")
    return tuple(marks)


def first_of_each(*objects: object) -> tuple[int, ...]:
    """Which of these are one object. Empty when none are."""
    ids = list(map(id, objects))
    if len(set(ids)) == len(ids):
        return ()
    first: dict[int, int] = {}
    return tuple(first.setdefault(identity, index) for index, identity in enumerate(ids))


def shared_memory(*tensors: torch.Tensor) -> tuple[Any, ...]:
    """How these overlap in memory. Empty when each has a storage of its own."""
    owners = first_of_each(*[tensor.untyped_storage() for tensor in tensors])
    sharing = {owner for index, owner in enumerate(owners) if owner != index}
    return tuple(
        (index, owner, tensor.storage_offset(), *tensor_geometry(tensor))
        for index, (owner, tensor) in enumerate(zip(owners, tensors, strict=False))
        if owner in sharing
    )


def operator_name(value: object) -> str | None:
    """As in "aten::add.Tensor". None for what is no operator."""
    kind = type(value)
    if issubclass(kind, CustomOpDef):
        return value._qualname  # type: ignore[attr-defined]
    if issubclass(kind, torch._ops.OpOverloadPacket):
        return value._qualified_op_name  # type: ignore[attr-defined]
    if issubclass(kind, torch._ops.OpOverload | torch._ops.HigherOrderOperator):
        return value.name()  # type: ignore[attr-defined]
    return None


def is_operator_namespace(module: object) -> bool:
    return isinstance(module, torch._ops._OpNamespace | torch._ops._Ops)


def is_mark(attribute: str) -> bool:
    return attribute.startswith("_dynamo_")


def is_dynamo_global(name: str) -> bool:
    return bool(_DYNAMO_GLOBAL.match(name))


def without_fx_patch(function: Any) -> Any:
    """While FX traces, it keeps its own wrapper in the place of each function under `torch.fx.wrap`."""
    is_patch = function.__globals__.get("__name__") == "torch.fx._symbolic_trace" and "__wrapped__" in vars(function)
    return function.__wrapped__ if is_patch else function


def tree_registration(cls: type) -> object:
    node = pytree.SUPPORTED_NODES.get(cls)
    return node and (node.flatten_fn, node.unflatten_fn)


def is_mesh_or_group(value: object) -> bool:
    return type(value).__name__ in ("DeviceMesh", "ProcessGroup") and is_torch_type(type(value))


def essence(value: Any) -> tuple[Any, ...] | None:
    """What counts of an object of torch's that also holds the rank, a remembered hash or a connection."""
    kind = type(value)
    if not is_torch_type(kind):
        return None
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if meshes and issubclass(kind, meshes.DeviceMesh):
        groups = tuple(getattr(value, "_dim_group_names", ()))
        is_member = getattr(value, "_coordinate_on_dim", None) is not None
        return value._flatten_rank_map, repr(value._layout), value.device_type, value.mesh_dim_names, groups, is_member
    if torch.distributed.is_available() and issubclass(kind, torch.distributed.ProcessGroup):
        return value.group_name, value.name(), tuple(torch.distributed.get_process_group_ranks(value))
    if issubclass(kind, torch.utils.hooks.RemovableHandle):
        return (value.id in (value.hooks_dict_ref() or ()),)
    if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
        return (str(value.node.expr if value.node.is_symbolic() else value),)
    return None


def without_counters(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without the numbers of its hooks, which depend on what else the process has hooked."""
    kept = {name: value for name, value in fields.items() if name not in DYNAMO_NOTES and name not in _OWN_WEIGHTS}
    for name in HOOK_TABLES.intersection(fields):
        table = kept.pop(name)
        if table and name.endswith(("_with_kwargs", "_always_called")):
            hooks = fields[name.removesuffix("_with_kwargs").removesuffix("_always_called")]
            kept[name] = [number in table for number in hooks]
        elif table and "state_dict" not in name:
            kept[name] = list(table.values())
    return dict(sorted(kept.items()))


def graph_nodes(graph: torch.fx.GraphModule | None) -> Iterator[torch.fx.Node]:
    """Those of its subgraphs too."""
    for module in graph.modules() if graph is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def refuse_live_objects(graph: torch.fx.GraphModule) -> None:
    """A stored graph would hold a copy of such an object, and the original would no longer advance."""
    for node in graph_nodes(graph):
        held = [attrgetter(node.target)(node.graph.owning_module)] if node.op == "get_attr" else []  # type: ignore[arg-type]
        for value in (*held, *pytree.tree_leaves((node.args, node.kwargs))):
            if isinstance(value, torch.Generator | torch.ScriptObject | torch.Stream | torch.Event):
                raise Uncacheable(f"its graph holds a live {type(value).__name__}")
