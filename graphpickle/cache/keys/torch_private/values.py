"""What the cache needs to know of tensors, operators and modules."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_HOOK_TABLES = frozenset(name for name in _MODULE_FIELDS if "hooks" in name)
# References to a module's own weights, and Dynamo's marks, which come and go without changing what it computes.
_DERIVED_FIELDS = (
    "_flat_weights",
    "_flat_weight_refs",
    "_compiled_call_impl",
    "_is_torch_compile",
    "_torchdynamo_wrapper_id",
)
CLASS_COUNTERS = ("_autograd_function_id",)
_MARKS = ("dynamic_indices", "weak_dynamic_indices", "unbacked_indices", "strict_unbacked_indices", "static_indices")
_SHAPE_MARKS = tuple(f"_dynamo_{name}" for name in (*_MARKS, "dynamic_range", "shape_ids", "unbacked_bounds"))


class Uncacheable(Exception):
    """No key could tell whether this trace is still right, or its result cannot be stored."""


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


def tensor_content(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A tensor with its values."""
    if isinstance(tensor, torch._subclasses.FakeTensor) or tensor.is_quantized:
        raise Uncacheable("the trace can read a fake or quantized tensor")
    outline = (*tensor_kind(tensor), *tensor_geometry(tensor))
    if tensor.is_meta or is_traceable_wrapper_subclass(tensor):
        return *outline, inner_tensors(tensor)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return *outline, hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()


def extras(tensor: torch.Tensor) -> dict[str, Any]:
    """Attributes that a user has set on a tensor."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_dynamo_")}


def shape_marks(tensor: torch.Tensor) -> list[str]:
    """What `mark_dynamic` and its relatives have asked for."""
    marks = {name: value for name in _SHAPE_MARKS if (value := vars(tensor).get(name))}
    return [f"{name} {sorted(map(repr, v.items() if isinstance(v, dict) else v))}" for name, v in marks.items()]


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


def operator_definition(value: object) -> tuple[Any, ...] | None:
    """An operator's name and, for a custom one, the functions that tracing may run. None for other values."""
    if isinstance(value, CustomOpDef):
        name = value._qualname
    elif isinstance(value, torch._ops.OpOverload):
        name = value._schema.name
    elif isinstance(value, torch._ops.OpOverloadPacket):
        name = value._qualified_op_name
    else:
        return (value.name(),) if isinstance(value, torch._ops.HigherOrderOperator) else None
    if (custom := OPDEFS.get(name)) is None:
        return name, str(getattr(value, "_schema", ""))
    return name, custom._schema, custom._init_fn, custom._abstract_fn, custom._setup_context_fn, custom._backward_fn


def without_counters(fields: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without the numbers of its hooks, which depend on what else the process has hooked."""
    kept = {name: value for name, value in fields.items() if name not in _DERIVED_FIELDS}
    for name in _HOOK_TABLES.intersection(fields):
        table = kept.pop(name)
        if table and name.endswith(("_with_kwargs", "_always_called")):
            hooks = fields[name.removesuffix("_with_kwargs").removesuffix("_always_called")]
            kept[name] = [number in table for number in hooks]
        elif table and "state_dict" not in name:
            kept[name] = list(table.values())
    return dict(sorted(kept.items()))


def split_module_fields(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's weights, and its other attributes, with its children by name only."""
    others = dict(fields)
    weights = {**others.pop("_parameters"), **others.pop("_buffers")}
    others["_modules"] = tuple(others["_modules"].items())
    others["_weights"] = (tuple(fields["_parameters"]), tuple(fields["_buffers"]))
    return weights, others


def set_constants(program: torch.export.ExportedProgram, constants: dict[str, Any]) -> None:
    program._constants = constants


def module_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters, buffers and plain tensor attributes."""
    fields = {**vars(module), **module._parameters, **module._buffers}
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}


def flatten_inputs(args: Any, kwargs: Any, describe: Callable[[object], str]) -> tuple[dict[str, Any], str]:
    """The leaves by name, and a description of the containers around them."""

    def structure(spec: Any) -> Any:
        return spec.type, spec.context, [structure(child) for child in spec.children()]

    leaves, spec = pytree.tree_flatten((args, kwargs))
    return {f"input {index}": leaf for index, leaf in enumerate(leaves)}, describe(structure(spec))


def resolve_dynamic_shapes(shapes: Any, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """The helpers that collect shapes by tensor identity, as the plain structure that they stand for."""
    helpers = (torch.export.ShapesCollection, torch.export.AdditionalInputs)
    return shapes.dynamic_shapes(model, args, kwargs) if isinstance(shapes, helpers) else shapes


def graph_nodes(graph: torch.fx.GraphModule | None) -> Iterator[torch.fx.Node]:
    """Those of its subgraphs too."""
    for module in graph.modules() if graph is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes
