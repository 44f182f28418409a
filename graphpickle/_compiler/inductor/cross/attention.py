"""Choosing the fused kernel for scaled_dot_product_attention, which torch does in C++ by asking the GPU."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
Tensor = torch.Tensor

_ATTENTION = aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALVES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8  # in elements, of flash attention's heads and of the rows of a mask
_WIDEST_FLASH_HEAD = 256
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"


@contextlib.contextmanager
def fused_attention(major: int, on_half_precision: Callable[[], None]) -> Iterator[None]:
    """Trace attention as on a GPU of this generation. That includes what Inductor's own passes turn into attention."""

    def attend(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not query.is_cuda:
            return _ATTENTION._op_dk(_COMPOSITE, query, *args, **kwargs)
        if query.dtype in _HALVES:
            on_half_precision()
        return _attend(major, query, *args, **kwargs)

    try:
        with mock.patch.dict(_ATTENTION.py_kernels, {_COMPOSITE: attend}):
            _ATTENTION._dispatch_cache.clear()
            yield
    finally:
        _ATTENTION._dispatch_cache.clear()


def _attend(
    major: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    mask, inputs = attn_mask, (query, key, value)
    if all(tensor.dim() == 3 for tensor in inputs):
        query, key, value = (tensor.unsqueeze(0) for tensor in inputs)
        result = _attend(major, query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return result.squeeze(0)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device))
    if _can_fuse(query, key, value, enable_gqa):
        if mask is None and _suits_flash(major, query, key, value, is_causal):
            width = query.shape[-1]
            scale = 1 / math.sqrt(width) if scale is None else scale
            padded = (_padded(tensor) for tensor in inputs)
            result = aten._scaled_dot_product_flash_attention.default(*padded, dropout_p, is_causal, scale=scale)[0]
            return result if width % _ALIGNMENT == 0 else result[..., :width]
        if _suits_efficient(major, query, key, value, attn_mask):  # torch judges the mask before it converts it
            if mask is not None:
                mask = _with_aligned_rows(mask).expand(*query.shape[:3], key.shape[2])
            if not _EFFICIENT_TAKES_GROUPS and key.shape[1] != query.shape[1]:
                key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
            efficient = aten._scaled_dot_product_efficient_attention.default
            return efficient(query, key, value, mask, False, dropout_p, is_causal, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math.default
    return unfused(*inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not all(tensor.dim() == 4 and _has_dense_rows(tensor) for tensor in (query, key, value)):
        return False
    heads, groups = query.shape[1], key.shape[1]
    return bool(
        query.shape[0] == key.shape[0] == value.shape[0]
        and groups == value.shape[1]
        and (heads == groups or groups == 1 or (enable_gqa and heads % groups == 0))
        and query.shape[3] == key.shape[3]
        and not any(statically_known_true(tensor.numel() == 0) for tensor in (query, key))
    )


def _suits_flash(major: int, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and major >= 8
        and query.dtype in _HALVES
        and query.shape[3] == value.shape[3] <= _WIDEST_FLASH_HEAD
        and (not is_causal or query.shape[2] == key.shape[2])  # its diagonal starts in the other corner
    )


def _suits_efficient(major: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    dtypes = (torch.float32, *(_HALVES if major >= 8 else [torch.float16]))
    alignment = 8 if query.dtype in _HALVES else 4 if major >= 8 else 1
    return bool(
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype in dtypes
        and all(tensor.shape[3] % alignment == 0 for tensor in (key, value))
        and (mask is None or mask.stride(-1) == 1)
    )


def _has_dense_rows(tensor: Tensor) -> bool:
    return bool(tensor.stride(-1) == 1 or tensor.shape[-1] == 1)


def _padded(tensor: Tensor) -> Tensor:
    padding = -tensor.shape[-1] % _ALIGNMENT
    return tensor if statically_known_true(padding == 0) else aten.constant_pad_nd.default(tensor, [0, padding])


def _with_aligned_rows(mask: Tensor) -> Tensor:
    if all(statically_known_true(stride % _ALIGNMENT == 0) for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    # At least one more, so that tracing need not ask whether a dynamic length is a multiple already.
    return aten.constant_pad_nd.default(mask, [0, _ALIGNMENT - length % _ALIGNMENT])[..., :length]
