"""Batch norm, RMS norm and softmax."""

from typing import Any

import torch

from graphpickle._devices.rules.building import StandIn, Value, aten, cast, cast_like, private, saved, widened
from graphpickle._devices.rules.table import ANY_ACCELERATOR, built_in

_HALVES = (torch.float16, torch.bfloat16)


@built_in("cuda", "miopen_batch_norm")
def _miopen_batch_norm(*args: Value) -> Any:
    _, weight, *_, training, _, _ = args
    results = aten.native_batch_norm.default(*args)
    statistics = (results[1], results[2]) if training else (StandIn(weight), StandIn(weight))
    return results[0], *statistics


@built_in("cuda", "cudnn_batch_norm")
def _cudnn_batch_norm(*args: Value) -> Any:
    return *_miopen_batch_norm(*args), StandIn(args[0], dtype=torch.uint8)


@built_in("cuda", "cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm_backward(x: Value, grad: Value, *args: Value) -> Any:
    """Only training uses these, and what they call the saved variance is its inverse square root, as elsewhere."""
    *tensors, epsilon = args[:6]
    return aten.native_batch_norm_backward.default(grad, x, *tensors, True, epsilon, [True, True, True])


def _last_dims(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


@built_in(ANY_ACCELERATOR, "_fused_rms_norm")
def _rms_norm(x: Value, shape: list[int], weight: Value, epsilon: Value) -> Any:
    wide = widened(x)
    if epsilon is None:
        epsilon = _machine_epsilon(x, wide)
    variance = aten.mean.dim(aten.mul.Tensor(wide, wide), _last_dims(shape), True)
    inverse = aten.rsqrt.default(aten.add.Tensor(variance, epsilon))
    result = aten.mul.Tensor(wide, inverse)
    result = cast_like(result if weight is None else aten.mul.Tensor(result, weight), x)
    return aten.contiguous.default(result), inverse


def _machine_epsilon(x: Value, wide: Value) -> Value:
    """That of the precision in which the kernel accumulates, not that of the input."""
    if example := saved(x):
        return torch.finfo(torch.float64 if example.dtype == "float64" else torch.float32).eps
    one = aten.new_ones.default(wide, [])
    return aten.sub.Tensor(aten.nextafter.default(one, aten.add.Tensor(one, one)), one)


@built_in(ANY_ACCELERATOR, "_fused_rms_norm_backward")
def _rms_norm_backward(grad: Value, x: Value, shape: list[int], inverse: Value, weight: Value, wanted: Any) -> Any:
    grad, normalized = widened(grad), aten.mul.Tensor(widened(x), inverse)
    weighted = grad if weight is None else aten.mul.Tensor(grad, weight)
    along = aten.mean.dim(aten.mul.Tensor(weighted, normalized), _last_dims(shape), True)
    x_grad = aten.mul.Tensor(aten.sub.Tensor(weighted, aten.mul.Tensor(normalized, along)), inverse)
    weight_grad = None
    if weight is not None and wanted[1]:
        weight_grad = cast_like(aten.sum_to_size.default(aten.mul.Tensor(grad, normalized), shape), weight)
    return aten.contiguous.default(cast_like(x_grad, x)) if wanted[0] else None, weight_grad


def _add_softmax_rules(name: str) -> None:
    @built_in(None, name)
    def forward(x: Value, dim: int, half_to_float: bool) -> Any:
        return private(name)(cast(x, torch.float32), dim, False) if half_to_float else NotImplemented

    @built_in(None, f"{name}_backward_data")
    def backward(grad: Value, result: Value, dim: int, input_dtype: torch.dtype) -> Any:
        example = saved(grad)
        if input_dtype not in _HALVES or (example and example.dtype != "float32"):
            return NotImplemented
        wide = (cast(tensor, torch.float32) for tensor in (grad, result))
        return cast(private(f"{name}_backward_data")(*wide, dim, torch.float32), input_dtype)


_add_softmax_rules("_softmax")
_add_softmax_rules("_log_softmax")
