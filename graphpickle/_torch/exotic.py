"""Taking apart, and safely putting together, tensors that are not one strided view."""

import contextlib
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor

from graphpickle._torch.tensors import fake_mode_of, is_fake
from graphpickle.errors import DeviceError

_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The index tensors, then the values."""
    with torch.no_grad():
        if tensor.layout == torch.sparse_coo:
            return tensor._indices(), tensor._values()
        values = tensor.detach().values()
        if tensor.layout in _ROW_MAJOR:
            return tensor.crow_indices(), tensor.col_indices(), values
        return tensor.ccol_indices(), tensor.row_indices(), values


def make_sparse(layout: torch.layout, shape: Any, coalesced: bool, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    values = parts[-1]
    if is_fake(values):
        metas = [torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts]
        mode = fake_mode_of(values)
        sparse = make_sparse(layout, shape, coalesced, tuple(metas))
        return mode.fake_tensor_converter.from_meta_and_device(mode, sparse, values.device)
    # On the host an index that is out of range raises an error. On a device it would end the process.
    checked = not values.is_meta
    if checked:
        require_own_memory(*parts[:-1])
        if values.device.type != "cpu":
            make_sparse(layout, shape, coalesced, tuple(part.cpu() for part in parts))
    options: Any = {"size": shape, "dtype": values.dtype, "device": values.device, "check_invariants": checked}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], layout=layout, **options)


def require_own_memory(*tensors: torch.Tensor) -> None:
    """An expanded tensor can claim any number of elements, each of which torch would then visit or copy."""
    if any(tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes() for tensor in tensors):
        raise ValueError("a part of a tensor has more elements than its storage")


def quantized_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The storage as bytes, then (scale, zero point) or (scales, zero points, axis)."""
    if is_fake(tensor) or tensor.is_meta:  # it has no quantizer
        nbytes = tensor.untyped_storage().nbytes()
        with fake_mode_of(tensor) if is_fake(tensor) else contextlib.nullcontext():
            return torch.empty(nbytes, dtype=torch.uint8, device=tensor.device), 1.0, 0
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())  # type: ignore[call-overload]
    if tensor.qscheme() == torch.per_tensor_affine:
        return memory, tensor.q_scale(), tensor.q_zero_point()
    return memory, tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()


def make_quantized(memory: torch.Tensor, dtype: torch.dtype, geometry: Any, quantizer: tuple[Any, ...]) -> torch.Tensor:
    """`memory` holds the whole storage, and `geometry`, which the caller has checked, is (shape, stride, offset)."""
    shape, stride, offset = geometry
    if is_fake(memory) or memory.is_meta:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        return type(memory)(memory.fake_mode, meta, memory.device) if is_fake(memory) else meta  # type: ignore[attr-defined,call-overload]
    if len(quantizer) == 2:
        scale, zero_point = quantizer
        empty = torch._empty_affine_quantized(
            (0,), scale=scale, zero_point=zero_point, dtype=dtype, device=memory.device
        )
    else:
        scales, zero_points, axis = quantizer
        if not (0 <= axis < len(shape) and scales.shape == zero_points.shape == (shape[axis],)):
            raise ValueError("a quantized tensor has not one scale for each channel")
        require_own_memory(scales, zero_points)
        empty = torch._empty_per_channel_affine_quantized(
            (0,) * len(shape), scales=scales, zero_points=zero_points, axis=axis, dtype=dtype, device=memory.device
        )
    return empty.set_(memory.untyped_storage(), offset, shape, stride)  # type: ignore[call-overload]


def mkldnn_as_dense(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, FakeTensor):
        return tensor.detach().to_dense()
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(tensor.fake_mode, meta, tensor.device)


def make_mkldnn(dense: torch.Tensor) -> torch.Tensor:
    if not is_fake(dense):
        require_own_memory(dense)
        return dense.to_mkldnn()
    key = getattr(fake_tensor, "_MKLDNN_DISPATCH_KEY", None)  # without it, a fake tensor is always strided
    if key is not None:
        dense.dispatch_keys = torch._C.DispatchKeySet(key)  # type: ignore[attr-defined]
    return dense


def nested_parts(tensor: Any) -> tuple[Any, ...]:
    """The buffer, then the shape, strides and offset of each component as lists."""
    geometry = tensor._nested_tensor_size(), tensor._nested_tensor_strides(), tensor._nested_tensor_storage_offsets()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage()), *(
        part.tolist() for part in geometry
    )


def make_nested(buffer: torch.Tensor, *geometry: list[Any]) -> torch.Tensor:
    """The caller has checked that each component lies inside the buffer."""
    if is_fake(buffer):
        raise DeviceError(
            "a nested tensor of strided layout has no fake form", remedy="Use layout=torch.jagged, or load it for real."
        )
    return torch._nested_view_from_buffer(
        buffer, *(torch.tensor(part, dtype=torch.int64, device="cpu") for part in geometry)
    ).detach()


JAGGED_ATTRIBUTES = ("_values", "_offsets", "_lengths", "_ragged_idx", "_metadata_cache", "_size", "_strides")


def ragged_size(tensor: Any) -> tuple[torch.Tensor, torch.SymInt]:
    """The offsets or lengths that a jagged tensor's ragged size stands for, and that size."""
    return tensor._offsets if tensor._lengths is None else tensor._lengths, tensor.shape[tensor._ragged_idx]


def set_ragged_size(fake: Any, size: torch.SymInt) -> None:
    fake.nested_int_memo = size


def jagged_parts(tensor: Any) -> tuple[Any, ...]:
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx, dict(tensor._metadata_cache)


def make_jagged(values: Any, offsets: Any, lengths: Any, dim: int, extremes: dict[str, torch.Tensor]) -> torch.Tensor:
    from torch.nested._internal.nested_tensor import NestedTensor

    if not (is_fake(offsets) or offsets.is_meta):
        require_own_memory(offsets, *([] if lengths is None else [lengths]))
        starts = offsets.tolist()
        ends = starts[1:] if lengths is None else [a + b for a, b in zip(starts, lengths.tolist(), strict=False)]
        if not all(0 <= start <= end <= values.shape[dim - 1] for start, end in zip(starts, ends, strict=False)):
            raise ValueError("the offsets of a jagged tensor lie outside its values")
    with fake_mode_of(values) if is_fake(values) else contextlib.nullcontext():
        return NestedTensor(values.detach(), offsets, lengths=lengths, _ragged_idx=dim, _metadata_cache=extremes)
