"""Allocating storages, and reaching their bytes."""

import math
from collections.abc import Sequence

import torch

from graphpickle._codec.tensors.tensor_loader import View
from graphpickle._format import weights
from graphpickle._format.container import StoredChunk
from graphpickle._torch import tensors
from graphpickle.errors import DeviceError

Located = tuple[weights.Chunk, StoredChunk]

MAX_THREADS = 8
HOST = torch.device("cpu")  # always named: after set_default_tensor_type, the default device may be a GPU


def thread_count() -> int:
    return min(torch.get_num_threads(), MAX_THREADS)


def first_storage(chunk: weights.Chunk) -> int:
    storage, _, _ = chunk.pieces[0]
    return storage


def storage_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())  # type: ignore[call-overload]


def host_view(host: torch.Tensor, start: int, length: int) -> memoryview:
    return tensors.host_memory(host.untyped_storage().data_ptr() + start, length)


def copy_values(destination: torch.Tensor, source: torch.Tensor) -> None:
    """copy_, into a destination that may be expanded."""
    for dim, step in enumerate(destination.stride()):
        if step == 0 and destination.shape[dim] > 1:
            destination, source = destination.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    with torch.no_grad():
        destination.copy_(source)


def allocate(nbytes: int, first: View, device: torch.device) -> torch.Tensor:
    """A storage, as its first tensor where the two coincide, which saves making a second tensor."""
    try:
        if first.span == nbytes and first.dtype is not torch.uint8:
            shape, stride, _ = first.geometry
            return torch.empty_strided(shape, stride, dtype=first.dtype, device=device)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except (RuntimeError, AssertionError) as error:
        raise _no_room(nbytes, device, error) from error


def mapped(region: memoryview, first: View) -> torch.Tensor:
    """A storage on these very bytes, in the form that `allocate` returns."""
    if first.span == len(region) and first.dtype is not torch.uint8:
        flat = torch.frombuffer(region, dtype=first.dtype)
        return flat if first.geometry[1] == (1,) else flat.as_strided_(*first.geometry)
    return torch.frombuffer(region, dtype=torch.uint8)


def moved_to(host: torch.Tensor, views: Sequence[View], device: torch.device) -> torch.Tensor:
    """A copy of the bytes `host` on `device`, in the form that `allocate` returns. `views` are the tensors on them.

    An NPU remembers the dtype and shape in which a storage arrived, and later changes of format go by those. So the
    bytes travel as a tensor that fills them, where there is one.
    """
    filling = next((view for view in views if _fills(view, host.nbytes)), None)
    try:
        if filling is None:
            return host.to(device)
        moved = host.view(filling.dtype).view(_shape_in_memory(filling)).to(device)
    except RuntimeError as error:
        raise _no_room(host.nbytes, device, error) from error
    shape, stride, _ = filling.geometry
    is_first = filling is views[0] and (moved.shape, moved.stride()) == (shape, stride)
    return moved if is_first else storage_bytes(moved)


def zeroed(nbytes: int, views: Sequence[View], device: torch.device) -> torch.Tensor:
    """The bytes of a new storage of zeros, which is made in the shape that `moved_to` would give it."""
    filling = next((view for view in views if _fills(view, nbytes)), None)
    shape, dtype = (_shape_in_memory(filling), filling.dtype) if filling else ([nbytes], torch.uint8)
    try:
        return storage_bytes(torch.zeros(shape, dtype=dtype, device=device))
    except (RuntimeError, AssertionError) as error:
        raise _no_room(nbytes, device, error) from error


def _fills(view: View, nbytes: int) -> bool:
    shape, _, _ = view.geometry
    return view.span == nbytes and math.prod(shape) * view.dtype.itemsize == nbytes > 0


def _shape_in_memory(view: View) -> list[int]:
    """Outermost dimension first. A contiguous tensor keeps its shape, whatever the strides of its dimensions of 1."""
    shape, stride, _ = view.geometry
    long_dims = [dim for dim, length in enumerate(shape) if length != 1]
    lengths = (shape[dim] for dim in sorted(long_dims, key=stride.__getitem__, reverse=True))
    return [1 if length == 1 else next(lengths) for length in shape]


def _no_room(nbytes: int, device: torch.device, error: Exception) -> DeviceError:
    return DeviceError(
        f"cannot allocate {nbytes:,} bytes on {device} ({str(error).splitlines()[0]}). "
        'Pass another device, such as device="cpu", or fake=True.'
    )
