"""What the cache needs to know of tensors, operators and modules."""

import contextlib
import hashlib
import inspect
import random
import re
import sys
from collections.abc import Iterator
from operator import attrgetter
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy
import torch
from torch._dynamo import trace_rules
from torch._library.custom_ops import CustomOpDef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect.origins import is_toolchain, package_of
from graphpickle._torch.hooks import HOOK_TABLES

DYNAMO_NOTES = frozenset({"_compiled_call_impl", "_is_torch_compile", "_torchdynamo_wrapper_id"})
"""Attributes that come and go as something is compiled, without changing what it computes."""
CLASS_COUNTERS = ("_autograd_function_id",)
STATIC_ADDRESS = "_dynamo_static_input_type"

_SCALARS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type(...), range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
# What a Triton kernel, its autotuner or its heuristics were defined with. Their other fields fill in as they run.
_TRITON_FIELDS = (
    *("fn", "_src", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "values", "configs"),
    *("keys", "reset_to_zero", "restore_value", "early_config_prune", "perf_model", "configs_top_k"),
)
_DYNAMO_GLOBAL = re.compile(r"_\d+_c\d+|__(import_|graphpickle_|resume_at|builtins_dict|\w+_\d+(_|$))")


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Look at real tensors in the middle of a trace without being traced."""
    with torch._C.DisableTorchFunction(), outside_dispatch_modes():
        yield


def outside_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    tracing = torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch()
    return _disable_current_modes() if tracing else contextlib.nullcontext()


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


def is_immutable(value: object) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_immutable, value))  # type: ignore[call-overload]
    return type(value) in _SCALARS


def is_torch_type(kind: type) -> bool:
    return package_of(kind.__module__) == "torch"


def dynamo_treatment(function: Any) -> str:
    """What the user has told Dynamo about a function or class, with `allow_in_graph` and its relatives."""
    module = getattr(function, "__module__", None) or "torch"
    if not isinstance(module, str):  # Cython's classes have a descriptor there, on which Dynamo would fail.
        return ""
    if is_toolchain(module):  # torch allows its own as it is imported.
        return "disallowed" * trace_rules.is_callable_disallowed(function)
    rules = {
        "disallowed": trace_rules.is_callable_disallowed,
        "allowed in the graph": trace_rules.is_callable_allowed,
        "traced without Dynamo": trace_rules.is_nonstrict_trace_callable,
    }
    found = [title for title, applies in rules.items() if applies(function)]
    return ", ".join(found + sorted(name for name in getattr(function, "__dict__", ()) if _is_directive(name)))


def _is_directive(attribute: str) -> bool:
    return attribute.startswith(("_dynamo_", "_torchdynamo_")) and attribute not in DYNAMO_NOTES


def is_binding(owner: object) -> bool:
    """Whether this is what pybind11 keeps as the `__self__` of a plain function."""
    return type(owner).__name__.startswith(("PyCapsule", "pybind11"))


def tensor_kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All but sizes and strides. The dispatch keys tell layouts, conjugate views and inference tensors apart."""
    return tensor.dtype, tensor.device, tensor.requires_grad, torch._C._dispatch_keys(tensor).raw_repr()


def tensor_geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Sizes and strides. Those that are ragged in a jagged tensor are None: its inner tensors determine them."""
    if tensor.layout is torch.jagged:
        return tuple(tuple(n if type(n) is int else None for n in part) for part in (tensor.shape, tensor.stride()))
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise Bypass("a sparse tensor, or a nested one that is not jagged, is involved")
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
    if not any(own.get("_specialize_on", {}).values()):  # torch 2.11's export leaves empty lists on its inputs.
        own.pop("_specialize_on", None)
    autograd = ((tensor.grad, tensor.grad_dtype) if tensor.is_leaf else None, len(tensor._backward_hooks or ()))
    view = (*tensor_geometry(tensor), tensor.storage_offset())
    return *tensor_kind(tensor), *view, autograd, shape_marks(tensor), inner, metadata, own


def tensor_content(tensor: torch.Tensor) -> bytes:
    """A digest of the elements. Those of a wrapper subclass are in its inner tensors."""
    if isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_quantized:
        raise Bypass("the trace can read a fake or quantized tensor")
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
    """For each object, the position of the first that is identical to it. Empty if all are distinct."""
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
    """Whether a name is of the kind that Dynamo adds to a module's globals, such as `__compiled_fn_1`."""
    return bool(_DYNAMO_GLOBAL.match(name))


def draws_from_global_generator(function: Any) -> bool:
    """Whether it is a function of `random` or `numpy.random`, each of which is a method of one hidden instance."""
    if type(function) not in (MethodType, BuiltinFunctionType):
        return False
    is_shared = any(function.__self__ is draw.__self__ for draw in (random.random, numpy.random.rand))  # type: ignore[attr-defined]
    return is_shared and function.__name__ != "get_state"


def compiled_original(function: Any) -> object:
    """The function that torch.compile has wrapped in this one, if it has. Its closure is the compiler's own state."""
    is_wrapper = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return vars(function).get("_torchdynamo_orig_callable") if is_wrapper else None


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
    """What counts of an object of torch's or Triton's that also holds the rank, a cache or a connection."""
    kind = type(value)
    if package_of(kind.__module__) == "triton" and hasattr(value, "fn"):
        return _triton_kernel(value)
    if not is_torch_type(kind):
        return None
    if kind in (torch.finfo, torch.iinfo):
        return (value.dtype,)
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


def _triton_kernel(kernel: Any) -> tuple[Any, ...]:
    """Triton compiles the source without running it, so the globals that it names are described here."""
    fields = {name: vars(kernel)[name] for name in _TRITON_FIELDS if name in vars(kernel)}
    scope = getattr(kernel.fn, "__globals__", {}) if inspect.isfunction(kernel.fn) else {}
    names = kernel.fn.__code__.co_names if scope else ()
    return fields, {name: scope[name] for name in names if name in scope}


def without_counters(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without the numbers of its hooks, which depend on what else the process has hooked."""
    kept = {name: value for name, value in fields.items() if name not in DYNAMO_NOTES and name not in _RNN_WEIGHT_LISTS}
    if "_non_persistent_buffers_set" in kept:  # torch only ever tests for membership.
        kept["_non_persistent_buffers_set"] = tuple(sorted(kept["_non_persistent_buffers_set"]))
    for name in HOOK_TABLES.intersection(fields):
        table = kept.pop(name)
        if table and name.endswith(("_with_kwargs", "_always_called")):
            hooks = fields[name.removesuffix("_with_kwargs").removesuffix("_always_called")]
            kept[name] = [number in table for number in hooks]
        elif table and "state_dict" not in name:
            kept[name] = list(table.values())
    return dict(sorted(kept.items()))


def has_children_table(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def graph_nodes(graph: torch.fx.GraphModule | None) -> Iterator[torch.fx.Node]:
    """The nodes of a graph and of its subgraphs."""
    for module in graph.modules() if graph is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def refuse_live_objects(graph: torch.fx.GraphModule) -> None:
    """A stored graph would hold a copy of such an object, and the original would no longer advance."""
    for node in graph_nodes(graph):
        held = [attrgetter(node.target)(node.graph.owning_module)] if node.op == "get_attr" else []  # type: ignore[arg-type]
        for value in (*held, *pytree.tree_leaves((node.args, node.kwargs))):
            if isinstance(value, torch.Generator | torch.ScriptObject | torch.Stream | torch.Event):
                raise Bypass(f"its graph holds a live {type(value).__name__}")
