"""Rules for layers. A module is written by the rule of its function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from graphpickle.tools.flexflow import arithmetic, layout
from graphpickle.tools.flexflow.lines import (
    NEEDS_SHAPES,
    ByAxis,
    Line,
    NoLine,
    TensorOperand,
    integer,
    number,
    operand,
    owned,
    spread,
)
from graphpickle.tools.flexflow.rules import LineRules
from graphpickle.tools.flexflow.shapes import Size, Unknown, differ, divided_up, ranked

RULES = LineRules()

NO_ACTIVATION, MAX_POOL, AVERAGE_POOL = 10, 30, 31
_NOT_IMAGES = "FlexFlow takes a batch of images here, of rank 4"

Pair = tuple[int, int]


def _pair(value: object) -> Pair:
    values = spread([value])
    return integer(values[0]), integer(values[-1])


def _all_owned(*weights: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if each is None else owned(each) for each in weights]


@RULES.add("linear")
def _linear(input: TensorOperand, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Line:
    if owned(weight).dim() != 2:
        raise NoLine("FlexFlow's LINEAR has a weight of rank 2")
    features = int(weight.shape[0])
    fields = [features, NO_ACTIVATION, int(bias is not None)]
    shape = operand(input).shape.resized(-1, features)
    return Line("LINEAR", [input], fields, shape, weights=_all_owned(weight, bias))


@RULES.add("conv2d")
def _conv2d(
    input: TensorOperand,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: ByAxis = 1,
    padding: ByAxis | str = 0,
    dilation: ByAxis = 1,
    groups: int = 1,
) -> Line:
    channels, kernel = int(owned(weight).shape[0]), _pair([int(size) for size in weight.shape[2:]])
    reach = [step * (size - 1) for step, size in zip(_pair(dilation), kernel, strict=True)]
    if padding == "same":
        pads = _pair([length // 2 for length in reach])
    else:
        pads = _pair(0 if padding == "valid" else padding)
    fields = [channels, *kernel, *_pair(stride), *pads, NO_ACTIVATION, integer(groups), int(bias is not None)]
    shape = operand(input).shape
    image = map(_slid, (shape.size(-2), shape.size(-1)), [length + 1 for length in reach], _pair(stride), pads)
    return (
        Line("CONV2D", [input], fields, ranked(shape.size(0), channels, *image), weights=_all_owned(weight, bias))
        .unless(reach != [size - 1 for size in kernel], f"FlexFlow has no dilation, and this has {dilation}")
        .unless(padding == "same" and any(length % 2 for length in reach), "FlexFlow pads both sides equally")
        .unless(differ(shape.rank, 4), _NOT_IMAGES)
    )


def _slid(size: Size, kernel: int, stride: int, pad: int) -> Size:
    return (size + 2 * pad - kernel) // stride + 1 if isinstance(size, int) else Unknown()


def _pool(
    kind: int,
    input: TensorOperand,
    kernel_size: ByAxis,
    stride: ByAxis | None,
    padding: ByAxis,
    ceil_mode: bool = False,
) -> Line:
    shape, kernel, pads = operand(input).shape, _pair(kernel_size), _pair(padding)
    strides = _pair(stride or kernel_size)
    sizes = shape.size(-2), shape.size(-1)
    image = [Unknown(), Unknown()] if ceil_mode else map(_slid, sizes, kernel, strides, pads)
    fields = [kernel[0], strides[0], pads[0], kind, NO_ACTIVATION]
    line = Line("POOL2D", [input], fields, ranked(shape.size(0), shape.size(1), *image))
    line.unless(differ(shape.rank, 4), _NOT_IMAGES)
    line.unless(any(a != b for a, b in (kernel, strides, pads)), "FlexFlow pools both axes alike")
    if ceil_mode and strides != (1, 1):
        known = all(isinstance(size, int) for size in sizes)
        line.unless(not known, f"FlexFlow has no ceil_mode, which matters at some sizes, and {NEEDS_SHAPES}")
        adds = known and any(map(_ceil_adds_window, sizes, kernel, strides, pads))
        line.unless(adds, f"FlexFlow has no ceil_mode, which adds a window at size {sizes}")
    return line


def _ceil_adds_window(size: Size, kernel: int, stride: int, pad: int) -> bool:
    # Torch leaves out a last window that would start in the padding.
    whole, left_over = divmod(integer(size) + 2 * pad - kernel, stride)
    return left_over != 0 and (whole + 1) * stride < integer(size) + pad


@RULES.add("max_pool2d")
def _max_pool(
    input: TensorOperand,
    kernel_size: ByAxis,
    stride: ByAxis | None = None,
    padding: ByAxis = 0,
    dilation: ByAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Line:
    if return_indices:
        raise NoLine("FlexFlow's pooling returns no indices")
    line = _pool(MAX_POOL, input, kernel_size, stride, padding, ceil_mode)
    return line.unless(_pair(dilation) != (1, 1), f"FlexFlow has no dilation, and this has {dilation}")


@RULES.add("avg_pool2d")
def _average_pool(
    input: TensorOperand,
    kernel_size: ByAxis,
    stride: ByAxis | None = None,
    padding: ByAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Line:
    counts_padding = count_include_pad and _pair(padding) != (0, 0)
    return (
        _pool(AVERAGE_POOL, input, kernel_size, stride, padding, ceil_mode)
        .unless(counts_padding, "FlexFlow's average leaves out the padding, as count_include_pad=False does")
        .unless(divisor_override is not None, "FlexFlow has no divisor_override")
    )


def _adaptive_pool(kind: int, input: TensorOperand, output_size: int | Sequence[int | None] | None) -> Line:
    shape, wanted = operand(input).shape, spread([output_size])
    sizes = shape.size(-2), shape.size(-1)
    outputs = [
        size if want is None else integer(want) for size, want in zip(sizes, (wanted[0], wanted[-1]), strict=True)
    ]
    if all(isinstance(size, int) for size in sizes):
        windows = [_adaptive_windows(integer(size), integer(count)) for size, count in zip(sizes, outputs, strict=True)]
        longest = max(windows, key=len)
        kernel, stride = len(longest[0]), max(longest[1].start, 1) if len(longest) > 1 else 1
        regular = [[range(at, at + kernel) for at in range(0, integer(size) - kernel + 1, stride)] for size in sizes]
        line = _pool(kind, input, kernel, stride, 0)
        line.unless(windows != regular, f"no single kernel and stride pool {sizes} to {tuple(outputs)}")
    else:
        line = _pool(kind, input, 1, 1, 0)
        line.unless(tuple(outputs) != sizes, f"the kernel depends on the size of the input, and {NEEDS_SHAPES}")
    line.shape = ranked(shape.size(0), shape.size(1), *outputs)
    return line


def _adaptive_windows(size: int, count: int) -> list[range]:
    return [range(index * size // count, divided_up((index + 1) * size, count)) for index in range(count)]


@RULES.add("adaptive_avg_pool2d")
def _adaptive_average_pool(input: TensorOperand, output_size: int | Sequence[int | None] | None) -> Line:
    return _adaptive_pool(AVERAGE_POOL, input, output_size)


@RULES.add(F.adaptive_max_pool2d)  # The ATen operator of that name also returns indices.
def _adaptive_max_pool(
    input: TensorOperand, output_size: int | Sequence[int | None] | None, return_indices: bool = False
) -> Line:
    if return_indices:
        raise NoLine("FlexFlow's pooling returns no indices")
    return _adaptive_pool(MAX_POOL, input, output_size)


@RULES.add("batch_norm")
def _batch_norm(
    input: TensorOperand,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    cudnn_enabled: bool = True,
) -> Line:
    return (
        Line("BATCH_NORM", [operand(input)], weights=_all_owned(weight, bias, running_mean, running_var))
        .unless(
            (eps, momentum) != (1e-5, 0.1), "FlexFlow's text has no eps or momentum, and these are not the defaults"
        )
        .unless(weight is None or bias is None, "FlexFlow's batch norm always has a scale and a bias")
        .unless(running_mean is None, "FlexFlow's batch norm always keeps running statistics")
    )


@RULES.add(F.batch_norm)
def _functional_batch_norm(
    input: TensorOperand,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Line:
    return _batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)


@RULES.add("layer_norm")
def _layer_norm(input: TensorOperand, *arguments: object, **options: object) -> Line:
    return Line("LAYER_NORM", [operand(input)]).unless(True, "FlexFlow's reader ignores a layer norm")


@RULES.add("embedding")
def _embedding(
    weight: torch.Tensor,
    indices: TensorOperand,
    padding_idx: int | None = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Line:
    return _functional_embedding(
        indices, weight, None if padding_idx == -1 else padding_idx, scale_grad_by_freq=scale_grad_by_freq
    )


@RULES.add(F.embedding)
def _functional_embedding(
    input: TensorOperand,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Line:
    rows, width = map(int, owned(weight).shape)
    return (
        Line("EMBEDDING", [operand(input)], [rows, width], input.shape.extended(width), weight.dtype, weights=[weight])
        .unless(padding_idx is not None, "FlexFlow's embedding has no padding_idx")
        .unless(max_norm is not None or scale_grad_by_freq, "FlexFlow's embedding rescales neither rows nor gradients")
    )


@RULES.add("dropout")
def _dropout(input: TensorOperand, p: float, train: bool) -> Line:
    return _functional_dropout(input, p, train)


@RULES.add(F.dropout)
def _functional_dropout(input: TensorOperand, p: float = 0.5, training: bool = True, inplace: bool = False) -> Line:
    if not training:
        return layout.identity(input)
    return Line("DROPOUT", [operand(input)], [float(number(p))], in_place=bool(inplace))


def _conv2d_module(conv: nn.Conv2d, x: TensorOperand) -> Line:
    line = _conv2d(x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    _channels, _height, _width, _stride_y, _stride_x, pad_y, pad_x, *_ = line.fields
    padded = pad_y or pad_x
    return line.unless(padded and conv.padding_mode != "zeros", f"FlexFlow pads with zeros, not {conv.padding_mode!r}")


def _batch_norm_module(m: nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d, x: TensorOperand) -> Line:
    return _batch_norm(x, m.weight, m.bias, m.running_mean, m.running_var, m.training, m.momentum, m.eps)


# By exact class: a subclass may compute anything.
MODULES: dict[type, Callable[[Any, TensorOperand], Line]] = {
    nn.Linear: lambda m, x: _linear(x, m.weight, m.bias),
    nn.Conv2d: _conv2d_module,
    nn.MaxPool2d: lambda m, x: _max_pool(
        x, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices
    ),
    nn.AvgPool2d: lambda m, x: _average_pool(
        x, m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad, m.divisor_override
    ),
    nn.AdaptiveAvgPool2d: lambda m, x: _adaptive_average_pool(x, m.output_size),
    nn.AdaptiveMaxPool2d: lambda m, x: _adaptive_max_pool(x, m.output_size, m.return_indices),
    nn.BatchNorm1d: _batch_norm_module,
    nn.BatchNorm2d: _batch_norm_module,
    nn.BatchNorm3d: _batch_norm_module,
    nn.LayerNorm: lambda m, x: _layer_norm(x),
    nn.Embedding: lambda m, x: _functional_embedding(
        x, m.weight, m.padding_idx, m.max_norm, m.norm_type, m.scale_grad_by_freq
    ),
    # Training or evaluation is chosen in FlexFlow, as in torch, so the module's present mode is not written.
    nn.Dropout: lambda m, x: _functional_dropout(x, m.p, True, m.inplace),
    nn.Softmax: lambda m, x: arithmetic.softmax(x, m.dim),
    nn.ReLU: lambda m, x: arithmetic.relu(x, m.inplace),
    nn.Sigmoid: lambda m, x: arithmetic.sigmoid(x),
    nn.Tanh: lambda m, x: arithmetic.tanh(x),
    nn.ELU: lambda m, x: arithmetic.elu(x, m.alpha, m.inplace),
    nn.GELU: lambda m, x: arithmetic.gelu(x, m.approximate),
    nn.Identity: lambda m, x: layout.identity(x),
    nn.Flatten: lambda m, x: layout.flatten(x, m.start_dim, m.end_dim),
    nn.Unflatten: lambda m, x: layout.unflatten(x, m.dim, m.unflattened_size),
}
