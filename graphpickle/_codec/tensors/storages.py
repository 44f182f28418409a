"""Allocating storages, and reaching their bytes."""

import torch

from graphpickle._codec.tensors.tensor_loader import View
from graphpickle._format import weights
from graphpickle._format.container import StoredChunk
from graphpickle._torch import tensors
from graphpickle.errors import DeviceError

Located = tuple[weights.Chunk, StoredChunk]

MAX_THREADS = 8


def thread_count() -> int:
    return min(torch.get_num_threads(), MAX_THREADS)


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
            return torch.empty_strided(*first.geometry[:2], dtype=first.dtype, device=device)
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except (RuntimeError, AssertionError) as error:
        raise _no_room(nbytes, device, error) from error


def moved_to(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    try:
        return host.to(device)
    except RuntimeError as error:
        raise _no_room(host.nbytes, device, error) from error


def _no_room(nbytes: int, device: torch.device, error: Exception) -> DeviceError:
    return DeviceError(
        f"cannot allocate {nbytes:,} bytes on {device} ({str(error).splitlines()[0]}). "
        'Pass another device, such as device="cpu", or fake=True.'
    )
