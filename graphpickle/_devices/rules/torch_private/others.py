"""Grid sampling, convolutions, dropout, matrix products, and the operators that concern the host."""

from collections.abc import Sequence

import torch

from graphpickle._devices.rules.building import (
    Arguments,
    Result,
    RuleSet,
    Size,
    Value,
    aten,
    cast,
    cast_like,
    total,
    widened,
)

RULES = RuleSet()

_CUDNN_SAMPLING = (0, 0, True)  # bilinear, zeros outside, corners aligned: all that cuDNN does

ByDim = Sequence[int]


@RULES.add("cuda", "cudnn_grid_sampler")
def _grid_sample(x: Value, grid: Value) -> Value:
    return cast_like(aten.grid_sampler_2d.default(widened(x), widened(grid), *_CUDNN_SAMPLING), x)


@RULES.add("cuda", "cudnn_grid_sampler_backward")
def _grid_sample_backward(x: Value, grid: Value, grad: Value) -> Result:
    grads = aten.grid_sampler_2d_backward.default(*map(widened, (grad, x, grid)), *_CUDNN_SAMPLING, [True, True])
    return cast_like(grads[0], x), cast_like(grads[1], grid)


@RULES.add("cuda", "cudnn_affine_grid_generator")
def _affine_grid(theta: Value, *shape: int) -> Value:
    return aten.affine_grid_generator.default(theta, list(shape), True)


@RULES.add("cuda", "cudnn_affine_grid_generator_backward")
def _affine_grid_backward(grad: Value, *shape: int) -> Value:
    return aten.affine_grid_generator_backward.default(grad, list(shape), True)


@RULES.add("cpu", "mkldnn_convolution")
@RULES.add("cuda", "miopen_convolution", "miopen_depthwise_convolution")
def _convolution(
    x: Value, weight: Value, bias: Value | None, padding: ByDim, stride: ByDim, dilation: ByDim, groups: Size, *_: bool
) -> Value:
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


@RULES.add("cuda", "cudnn_convolution")
def _cudnn_convolution(
    x: Value, weight: Value, padding: ByDim, stride: ByDim, dilation: ByDim, groups: Size, *_: bool
) -> Value:
    return _convolution(x, weight, None, padding, stride, dilation, groups)


@RULES.add("cuda", "cudnn_convolution_transpose")
def _transposed_convolution(
    x: Value, weight: Value, padding: ByDim, extra: ByDim, stride: ByDim, dilation: ByDim, groups: Size, *_: bool
) -> Value:
    return aten.convolution.default(x, weight, None, stride, padding, dilation, True, extra, groups)


@RULES.add("cuda", "miopen_convolution_transpose")
def _miopen_transposed_convolution(
    x: Value, weight: Value, bias: Value | None, padding: ByDim, extra: ByDim, stride: ByDim, dilation: ByDim,
    groups: Size, *_: bool,
) -> Value:  # fmt: skip
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, True, extra, groups)


@RULES.add("cuda", "cudnn_convolution_relu", "miopen_convolution_relu")
def _convolution_relu(
    x: Value, weight: Value, bias: Value | None, stride: ByDim, padding: ByDim, dilation: ByDim, groups: Size
) -> Value:
    return aten.relu.default(_convolution(x, weight, bias, padding, stride, dilation, groups))


@RULES.add("cuda", "cudnn_convolution_add_relu", "miopen_convolution_add_relu")
def _convolution_add_relu(
    x: Value, weight: Value, other: Value, alpha: float | None, bias: Value | None, stride: ByDim, padding: ByDim,
    dilation: ByDim, groups: Size,
) -> Value:  # fmt: skip
    result = _convolution(x, weight, bias, padding, stride, dilation, groups)
    return aten.relu.default(aten.add.Tensor(result, other, alpha=1 if alpha is None else alpha))


@RULES.add("cuda", "_conv_depthwise2d", "conv_depthwise3d")
def _depthwise_convolution(
    x: Value, weight: Value, _kernel: ByDim, bias: Value | None, stride: ByDim, padding: ByDim, dilation: ByDim
) -> Value:
    return _convolution(x, weight, bias, padding, stride, dilation, aten.sym_size.int(x, 1))


def _has_generator(arguments: Arguments, _: Arguments) -> str | None:
    return None if arguments["generator"] is None else "its generator belongs to the saved device"


@RULES.add("cuda", "_fused_dropout", objection=_has_generator)
def _dropout(x: Value, kept: float, _: None) -> Result:
    results = aten.native_dropout.default(x, 1 - kept, True)
    return results[0], cast(results[1], torch.uint8)


@RULES.add("cuda", "_masked_scale")
def _masked_scale(x: Value, mask: Value, scale: float) -> Value:
    return aten.mul.Tensor(aten.mul.Tensor(x, mask), scale)


@RULES.add("cuda", "mm.dtype", "bmm.dtype")
def _product_in(a: Value, b: Value, dtype: torch.dtype) -> Value:
    return aten.matmul.default(cast(a, dtype), cast(b, dtype))


@RULES.add("cuda", "addmm.dtype", "baddbmm.dtype")
def _sum_of_product_in(bias: Value, a: Value, b: Value, dtype: torch.dtype, *, beta: float, alpha: float) -> Value:
    product = aten.mul.Tensor(_product_in(a, b, dtype), alpha)
    return total(product, aten.mul.Tensor(cast(bias, dtype), beta) if beta != 0 else None)


@RULES.add(None, "_pin_memory", "pin_memory")
def _pin_memory(x: Value, _device: object) -> Value:
    return aten.clone.default(x)


def _on_host(tensor: Value) -> Value:
    return aten._to_copy.default(tensor, device=torch.device("cpu"))


# Every backend wants these arguments on the host, so they go back there when the host's tensors move.


@RULES.add("cpu", "_pack_padded_sequence")
def _pack(x: Value, lengths: Value, batch_first: bool) -> Value:
    return aten._pack_padded_sequence.default(x, _on_host(lengths), batch_first)


@RULES.add("cpu", "tensor_split.tensor_indices_or_sections")
def _tensor_split(x: Value, indices: Value, dim: int) -> Value:
    return aten.tensor_split.tensor_indices_or_sections(x, _on_host(indices), dim)
