"""Tensors that wrap others: subclasses with __tensor_flatten__, DTensors, and those of functionalization."""

import types
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from graphpickle._codec.decoder import TORCH_REFUSALS, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.torch_private import dtensors
from graphpickle._torch import tensors
from graphpickle.errors import (
    Argument,
    DeviceError,
    InvalidPayloadError,
    Phrase,
    ProcessGroupError,
    UnsupportedValueError,
)

_PLAIN_TYPES = (int, float, bool, str, torch.Size, torch.dtype, torch.device)


def flattened(tensor: Any) -> tuple[dict[str, object], object]:
    """The inner tensors by name, and the context."""
    dtensors.finish_collective(tensor)
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def added_attributes(tensor: Any, attributes: dict[str, object]) -> dict[str, object]:
    """Those of the attributes that __tensor_unflatten__ would not give back."""
    inner, context = flattened(tensor)
    if attributes.keys() <= inner.keys():
        return {}
    rebuilt = vars(type(tensor).__tensor_unflatten__(dict(inner), context, tensor.shape, tensor.stride()))
    return {
        name: value
        for name, value in attributes.items()
        if name not in inner and not (name in rebuilt and _is_same(value, rebuilt[name]))
    }


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, dict):
        return _is_same(list(a.items()), list(b.items()))
    if isinstance(a, types.FunctionType):  # the constructor made both
        return a.__code__ is b.__code__
    return isinstance(a, _PLAIN_TYPES) and repr(a) == repr(b)


class FunctionalStorages(set[int]):
    def __init__(self, _: Encoder) -> None:
        super().__init__()


def check_functional(encoder: Encoder, tensor: torch.Tensor) -> None:
    """Functionalization keeps aliases in step by replaying their views, and does not say what those were."""
    seen, storage = encoder.part(FunctionalStorages), tensors.storage_identity(tensor)
    if type(tensor) is not torch.Tensor or tensors.base_of(tensor) is not None or storage in seen:
        raise UnsupportedValueError(
            "this functionalized tensor is a view of another, or belongs to a trace that is running",
            remedy="Save the tensor that it views, or save it once functionalization has ended.",
        )
    seen.add(storage)


def own_dtensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: Any, shape: Any, stride: Any, order: Any, saved_at: Any
) -> torch.Tensor:
    """The DTensor on this rank's mesh, if the part that was saved is also this rank's."""
    if not isinstance(getattr(mesh, "real_obj", mesh), DeviceMesh):  # Dynamo may have wrapped it in a fake
        raise InvalidPayloadError("a DTensor has no mesh")
    if local.device.type not in (mesh.device_type, "meta"):
        raise DeviceError(
            f"a DTensor cannot be on {local.device.type} while its mesh is of {mesh.device_type} devices",
            remedy=Phrase("Load it without ", Argument("device"), ", or save its full_tensor()."),
        )
    with refusal_of("a DTensor", *TORCH_REFUSALS, TypeError, AssertionError):
        tensor = dtensors.make_dtensor(local, mesh, placements, shape, stride, order)
        if dtensors.is_own_part(tensor, saved_at):
            return tensor
    here = mesh.get_coordinate()
    raise ProcessGroupError(
        f"a DTensor placed as {list(placements)} holds the part of the rank at {saved_at and list(saved_at)} "
        f"of its mesh, and this rank is at {here and list(here)}",
        remedy='Load the payload that this rank saved, or save with Options(tensors="external") and pass state_dict=.',
    )
