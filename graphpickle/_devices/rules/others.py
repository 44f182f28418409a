"""Grid sampling, convolutions, dropout, matrix products, and the operators that concern the host."""

from typing import Any

import torch

from graphpickle._devices.rules.building import Value, aten, cast, cast_like, private, total, widened
from graphpickle._devices.rules.table import built_in

_CUDNN_SAMPLING = (0, 0, True)  # bilinear, zeros outside, corners aligned: all that cuDNN does


@built_in("cuda", "cudnn_grid_sampler")
def _grid_sample(x: Value, grid: Value) -> Value:
    return cast_like(aten.grid_sampler_2d.default(widened(x), widened(grid), *_CUDNN_SAMPLING), x)


@built_in("cuda", "cudnn_grid_sampler_backward")
def _grid_sample_backward(x: Value, grid: Value, grad: Value) -> Value:
    grads = aten.grid_sampler_2d_backward.default(*map(widened, (grad, x, grid)), *_CUDNN_SAMPLING, [True, True])
    return cast_like(grads[0], x), cast_like(grads[1], grid)


@built_in("cuda", "cudnn_affine_grid_generator")
def _affine_grid(theta: Value, *shape: int) -> Value:
    return aten.affine_grid_generator.default(theta, list(shape), True)


@built_in("cuda", "cudnn_affine_grid_generator_backward")
def _affine_grid_backward(grad: Value, *shape: int) -> Value:
    return aten.affine_grid_generator_backward.default(grad, list(shape), True)


@built_in("cpu", "mkldnn_convolution")
@built_in("cuda", "miopen_convolution", "miopen_depthwise_convolution")
def _convolution(x: Value, weight: Value, bias: Value, padding: Any, stride: Any, dilation: Any, *rest: Any) -> Value:
    return aten.convolution.default(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), rest[0])


@built_in("cuda", "cudnn_convolution")
def _cudnn_convolution(x: Value, weight: Value, *rest: Any) -> Value:
    return _convolution(x, weight, None, *rest)


@built_in("cuda", "cudnn_convolution_transpose")
def _transposed_convolution(x: Value, weight: Value, padding: Any, output_padding: Any, *rest: Any) -> Value:
    stride, dilation, groups = rest[:3]
    return aten.convolution.default(x, weight, None, stride, padding, dilation, True, output_padding, groups)


@built_in("cuda", "cudnn_convolution_relu", "miopen_convolution_relu")
def _convolution_relu(x: Value, weight: Value, bias: Value, stride: Any, padding: Any, *rest: Any) -> Value:
    return aten.relu.default(_convolution(x, weight, bias, padding, stride, *rest))


@built_in("cuda", "cudnn_convolution_add_relu", "miopen_convolution_add_relu")
def _convolution_add_relu(x: Value, weight: Value, other: Value, alpha: Any, *rest: Any) -> Value:
    bias, stride, padding, dilation, groups = rest
    result = _convolution(x, weight, bias, padding, stride, dilation, groups)
    return aten.relu.default(aten.add.Tensor(result, other, alpha=1 if alpha is None else alpha))


@built_in("cuda", "_conv_depthwise2d", "conv_depthwise3d")
def _depthwise_convolution(
    x: Value, weight: Value, _: Any, bias: Value, stride: Any, padding: Any, dilation: Any
) -> Any:
    return _convolution(x, weight, bias, padding, stride, dilation, aten.sym_size.int(x, 1))


def _has_generator(x: Value, kept: float, generator: Any) -> str | None:
    return None if generator is None else "its generator belongs to the saved device"


@built_in("cuda", "_fused_dropout", objection=_has_generator)
def _dropout(x: Value, kept: float, _: None) -> Any:
    results = aten.native_dropout.default(x, 1 - kept, True)
    return results[0], cast(results[1], torch.uint8)


@built_in("cuda", "_masked_scale")
def _masked_scale(x: Value, mask: Value, scale: float) -> Value:
    return aten.mul.Tensor(aten.mul.Tensor(x, mask), scale)


@built_in("cuda", "mm.dtype", "bmm.dtype")
def _product_in(a: Value, b: Value, dtype: torch.dtype) -> Value:
    return aten.matmul.default(cast(a, dtype), cast(b, dtype))


@built_in("cuda", "addmm.dtype", "baddbmm.dtype")
def _sum_of_product_in(bias: Value, a: Value, b: Value, dtype: torch.dtype, *, beta: Any, alpha: Any) -> Value:
    product = aten.mul.Tensor(_product_in(a, b, dtype), alpha)
    return total(product, aten.mul.Tensor(cast(bias, dtype), beta) if beta != 0 else None)


@built_in(None, "_pin_memory", "pin_memory")
def _pin_memory(x: Value, _: Any) -> Value:
    return aten.clone.default(x)


def _on_host(tensor: Value) -> Value:
    return private("_to_copy")(tensor, device=torch.device("cpu"))


# Every backend wants these arguments on the host, so they go back there when the host's tensors move.


@built_in("cpu", "_pack_padded_sequence")
def _pack(x: Value, lengths: Value, batch_first: bool) -> Value:
    return private("_pack_padded_sequence")(x, _on_host(lengths), batch_first)


@built_in("cpu", "tensor_split.tensor_indices_or_sections")
def _tensor_split(x: Value, indices: Value, dim: int) -> Value:
    return aten.tensor_split.tensor_indices_or_sections(x, _on_host(indices), dim)
