"""Batch norm, RMS norm and softmax."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphpickle._devices.backends import ANY_ACCELERATOR
from graphpickle._devices.rules.building import (
    Result,
    RuleSet,
    StandIn,
    Value,
    aten,
    cast,
    cast_like,
    saved,
    widened,
)

RULES = RuleSet()

_HALVES = (torch.float16, torch.bfloat16)


@RULES.add("cuda", "miopen_batch_norm")
def _miopen_batch_norm(*args: Any) -> tuple[Result, ...]:
    _x, weight, *_, training, _momentum, _epsilon = args
    results = aten.native_batch_norm.default(*args)
    statistics = (results[1], results[2]) if training else (StandIn(weight), StandIn(weight))
    return results[0], *statistics


@RULES.add("cuda", "cudnn_batch_norm")
def _cudnn_batch_norm(x: Value, *args: object) -> Result:
    return *_miopen_batch_norm(x, *args), StandIn(x, dtype=torch.uint8)


@RULES.add("cuda", "cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def _batch_norm_backward(x: Value, grad: Value, *args: object) -> Result:
    """Only training uses these, and what they call the saved variance is its inverse square root, as elsewhere."""
    weight, running_mean, running_variance, mean, inverse, epsilon, *_reserve = args
    statistics = running_mean, running_variance, mean, inverse
    return aten.native_batch_norm_backward.default(grad, x, weight, *statistics, True, epsilon, [True, True, True])


def _last_dims(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


@RULES.add(ANY_ACCELERATOR, "_fused_rms_norm")
def _rms_norm(x: Value, shape: list[int], weight: Value | None, epsilon: float | Value | None) -> Result:
    wide = widened(x)
    if epsilon is None:
        epsilon = _machine_epsilon(x, wide)
    variance = aten.mean.dim(aten.mul.Tensor(wide, wide), _last_dims(shape), True)
    inverse = aten.rsqrt.default(aten.add.Tensor(variance, epsilon))
    result = aten.mul.Tensor(wide, inverse)
    result = cast_like(result if weight is None else aten.mul.Tensor(result, weight), x)
    return aten.contiguous.default(result), inverse


def _machine_epsilon(x: Value, wide: Value) -> float | Value:
    """That of the precision in which the kernel accumulates, not that of the input."""
    if example := saved(x):
        return torch.finfo(torch.float64 if example.dtype == "float64" else torch.float32).eps
    one = aten.new_ones.default(wide, [])
    return aten.sub.Tensor(aten.nextafter.default(one, aten.add.Tensor(one, one)), one)


@RULES.add(ANY_ACCELERATOR, "_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Value, x: Value, shape: list[int], inverse: Value, weight: Value | None, wanted: Sequence[bool]
) -> Result:
    grad, normalized = widened(grad), aten.mul.Tensor(widened(x), inverse)
    weighted = grad if weight is None else aten.mul.Tensor(grad, weight)
    along = aten.mean.dim(aten.mul.Tensor(weighted, normalized), _last_dims(shape), True)
    x_grad = aten.mul.Tensor(aten.sub.Tensor(weighted, aten.mul.Tensor(normalized, along)), inverse)
    weight_grad = None
    if weight is not None and wanted[1]:
        weight_grad = cast_like(aten.sum_to_size.default(aten.mul.Tensor(grad, normalized), shape), weight)
    return aten.contiguous.default(cast_like(x_grad, x)) if wanted[0] else None, weight_grad


@RULES.add(None, "_softmax")
def _softmax(x: Value, dim: int, half_to_float: bool) -> Result:
    return aten._softmax.default(cast(x, torch.float32), dim, False) if half_to_float else NotImplemented


@RULES.add(None, "_log_softmax")
def _log_softmax(x: Value, dim: int, half_to_float: bool) -> Result:
    return aten._log_softmax.default(cast(x, torch.float32), dim, False) if half_to_float else NotImplemented


def _in_float32(
    backward: Callable[..., Value], grad: Value, result: Value, dim: int, input_dtype: torch.dtype
) -> Result:
    example = saved(grad)
    if input_dtype not in _HALVES or (example and example.dtype != "float32"):
        return NotImplemented
    return cast(backward(cast(grad, torch.float32), cast(result, torch.float32), dim, torch.float32), input_dtype)


RULES.add(None, "_softmax_backward_data")(functools.partial(_in_float32, aten._softmax_backward_data.default))
RULES.add(None, "_log_softmax_backward_data")(functools.partial(_in_float32, aten._log_softmax_backward_data.default))
