"""DTensors and their placements. torch.distributed.tensor is imported only when one is made."""

import importlib
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from graphpickle._torch.tensors import is_fake

DTENSOR = "torch.distributed.tensor.DTensor"
PENDING_COLLECTIVE = "torch.distributed._functional_collectives.AsyncCollectiveTensor"

_TYPES = "torch.distributed.tensor.placement_types"
# By kind: the module, the class, and the attributes that are also its constructor's keywords.
_PLACEMENTS = {
    "replicate": (_TYPES, "Replicate", ()),
    "shard": (_TYPES, "Shard", ("dim",)),
    "strided_shard": (_TYPES, "_StridedShard", ("dim", "split_factor")),
    "partial": (_TYPES, "Partial", ("reduce_op",)),
    "norm_partial": ("torch.distributed.tensor._ops._math_ops", "_NormPartial", ("norm_type",)),
    "mask_partial": (_TYPES, "_MaskPartial", ("reduce_op", "offset_shape", "offset_dim")),
}
PLACEMENT_CLASSES = [f"{module}.{class_name}" for module, class_name, _ in _PLACEMENTS.values()]


def dotted_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def placement_parts(placement: Any) -> tuple[object, ...] | None:
    """The kind and its fields, or None for a class that is not torch's."""
    for kind, (module, class_name, fields) in _PLACEMENTS.items():
        if dotted_name(type(placement)) == f"{module}.{class_name}":
            parts = (kind, *(getattr(placement, field) for field in fields))
            mask = getattr(placement, "mask_buffer", None)
            return parts if mask is None else (*parts, mask.data, mask.refcount)
    return None


def make_placement(kind: str, *values: Any) -> object:
    module, class_name, fields = _PLACEMENTS[kind]
    arguments = dict(zip(fields, values, strict=False))
    # FX prints these fields into code, some of them unquoted.
    if len(arguments) < len(fields) or not all(map(_is_printable, arguments.values())):
        raise ValueError("a placement is malformed")
    placement = getattr(importlib.import_module(module), class_name)(**arguments)
    if kind == "mask_partial":
        mask, uses = values[len(fields) :]
        if not (isinstance(mask, torch.Tensor | None) and type(uses) is int):
            raise ValueError("the mask of a placement is malformed")
        placement.mask_buffer.data, placement.mask_buffer.refcount = mask, uses
    return placement


def _is_printable(field: object) -> bool:
    if isinstance(field, str):
        return field.isascii() and field.isidentifier()
    if isinstance(field, tuple):
        return all(isinstance(size, int | torch.SymInt) for size in field)
    return isinstance(field, int | float | torch.SymInt | None)


def dtensor_parts(tensor: Any) -> tuple[object, ...]:
    """The local tensor, mesh, placements, shape, strides, order of sharding, and this rank's coordinate."""
    spec = tensor._spec
    order = None if spec.shard_order is None else tuple(tuple(entry) for entry in spec.shard_order)
    coordinate = spec.mesh.get_coordinate()
    geometry = spec.tensor_meta.shape, tuple(spec.tensor_meta.stride)
    return tensor._local_tensor, spec.mesh, tuple(spec.placements), *geometry, order, coordinate and tuple(coordinate)


def make_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: tuple[Any, ...], shape: Any, stride: Any, order: Any
) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Placement
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

    if len(placements) != mesh.ndim or not all(isinstance(placement, Placement) for placement in placements):
        raise ValueError("a DTensor has not one placement for each dimension of its mesh")
    settings: dict[str, Any] = {"tensor_meta": TensorMeta(shape, stride, local.dtype)}
    if order is not None:
        settings["shard_order"] = tuple(ShardOrderEntry(*entry) for entry in order)
    if "use_strided_shard_as_shard_order" in DTensorSpec.__dataclass_fields__:
        settings["use_strided_shard_as_shard_order"] = order is None
    return DTensor(local, DTensorSpec(mesh, placements, **settings), requires_grad=local.requires_grad)  # type: ignore[call-arg]


def is_own_part(tensor: Any, saved_at: tuple[int, ...] | None) -> bool:
    """Whether the local tensor of the rank at that coordinate can stand for this rank's."""
    here, local = tensor.device_mesh.get_coordinate(), tensor._local_tensor
    if here is None or saved_at is None:
        return here is None and saved_at is None
    moves = zip(tensor.placements, saved_at, here, strict=True)
    if all(placement.is_replicate() or before == now for placement, before, now in moves):
        return True
    return (is_fake(local) or local.is_meta) and _is_evenly_sharded(tensor)


def _is_evenly_sharded(tensor: Any) -> bool:
    """Then all ranks have parts of one shape. It asks the sizes' hints, so as to add no guard."""
    parts = [1] * tensor.dim()
    for dimension, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim"):
            parts[placement.dim] *= tensor.device_mesh.size(dimension)
    hints = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    return all(count == 1 or (hint is not None and hint % count == 0) for hint, count in zip(hints, parts, strict=True))


def finish_collective(tensor: torch.Tensor) -> None:
    """The memory of a collective's result holds it only once it has been waited for."""
    if dotted_name(type(tensor)) == PENDING_COLLECTIVE and not is_fake(tensor.elem):  # type: ignore[attr-defined]
        tensor.trigger_wait()  # type: ignore[attr-defined]
