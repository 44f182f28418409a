"""One rule for each private callable whose public form is another callable, or takes other arguments.

A rule has the private callable's own parameters, after `call`. Each argument is a constant or a Node, whose value is
unknown. `call(target, ...)` records a public call; a string names a method. The rule returns the value of the private
call, or NotImplemented for arguments that its public function would treat differently.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

Call = Callable[..., fx.Node]
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}

_NN = "torch._C._nn."
_VF = "torch._C._VariableFunctions."
_REDUCTIONS = ("none", "mean", "sum")
_PAD_MODES = ("reflect", "replicate", "circular", "constant")
_DISTANCE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. A name that the running torch lacks is passed over."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _word(words: tuple[str, ...], code: Any) -> str | None:
    """The word that a public function takes for one of ATen's integer codes."""
    return words[code] if type(code) is int and 0 <= code < len(words) else None


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, (int, float)) for value in values)


# ---- modes, logging and scalars ----


@rule("torch._C._set_grad_enabled")
def _set_grad_enabled(call: Call, mode: Any) -> None:
    call(torch.set_grad_enabled, mode)


@rule("torch._C._log_api_usage_once")
def _log_api_usage(call: Call, event: Any) -> None:
    return None


@rule("torch.ops.aten._local_scalar_dense", "torch.ops.aten._local_scalar_dense.default")
def _local_scalar(call: Call, self: Any) -> Any:
    return call("item", self)


@rule("torch._weight_norm", "torch.ops.aten._weight_norm", "torch.ops.aten._weight_norm.default")
def _weight_norm(call: Call, v: Any, g: Any, dim: Any = 0) -> Any:
    return call(operator.mul, v, call(operator.truediv, g, call(torch.norm_except_dim, v, 2, dim)))


# ---- activations ----
# Those that work in place have no rule here. They become ATen operators, which dead-code elimination knows to keep.


def _of_one_tensor(public: Any) -> Rule:
    return lambda call, input: call(public, input)


def _softmax(public: Any) -> Rule:
    return lambda call, input, dim, half_to_float: (
        call(public, input, dim) if half_to_float is False else NotImplemented
    )


for _name in ("hardsigmoid", "hardswish", "mish", "relu6", "silu"):
    RULES[_NN + _name] = _of_one_tensor(getattr(F, _name))
RULES["torch._softmax"] = _softmax(torch.softmax)
RULES["torch._log_softmax"] = _softmax(torch.log_softmax)


@rule(_NN + "elu")
def _elu(call: Call, input: Any, alpha: Any = 1.0, scale: Any = 1, input_scale: Any = 1) -> Any:
    return call(F.elu, input, alpha) if scale == 1 and input_scale == 1 else NotImplemented


@rule(_NN + "glu")
def _glu(call: Call, input: Any, dim: Any = -1) -> Any:
    return call(F.glu, input, dim)


@rule(_NN + "hardtanh")
def _hardtanh(call: Call, input: Any, min_val: Any = -1, max_val: Any = 1) -> Any:
    if not _are_numbers(min_val, max_val) or min_val > max_val:
        return NotImplemented
    return call(F.hardtanh, input, min_val, max_val)


@rule(_NN + "leaky_relu")
def _leaky_relu(call: Call, input: Any, negative_slope: Any = 0.01) -> Any:
    return call(F.leaky_relu, input, negative_slope)


# ---- padding, resampling and pooling ----


@rule(_NN + "pad")
def _pad(call: Call, input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Any:
    return call(F.pad, input, pad, mode, value)


@rule(_NN + "_pad_circular")
def _pad_circular(call: Call, input: Any, pad: Any) -> Any:
    return call(F.pad, input, pad, "circular")


@rule(_NN + "_pad_enum")
def _pad_enum(call: Call, input: Any, pad: Any, mode: Any, value: Any = None) -> Any:
    word = _word(_PAD_MODES, mode)
    return call(F.pad, input, pad, word, value) if word else NotImplemented


def _edge_padding(mode: str, rank: int) -> Rule:
    def pad(call: Call, input: Any, padding: Any) -> Any:
        sides = [padding] * 2 * rank if type(padding) is int else padding
        return call(F.pad, input, sides, mode) if isinstance(sides, (list, tuple)) else NotImplemented

    return pad


def _interpolation(mode: str, **options: Any) -> Rule:
    """ATen takes a size, a list of factors, or a size with a scale for each axis. The last has no public function."""

    def nearest(call: Call, input: Any, output_size: Any, *scales: Any, **named: Any) -> Any:
        return aligned(call, input, output_size, None, *scales, **named)

    def aligned(call: Call, input: Any, output_size: Any, align_corners: Any, *scales: Any, **named: Any) -> Any:
        given = [scale for scale in (*scales, *named.values()) if scale is not None]
        if "out" in named or len(given) != (output_size is None) or (mode == "lanczos" and align_corners is not False):
            return NotImplemented
        extent = {"scale_factor": given[0]} if given else {"size": output_size}
        corners = {} if align_corners is None else {"align_corners": align_corners}
        return call(F.interpolate, input, **extent, mode=mode, **corners, **options)

    return nearest if mode.startswith("nearest") else aligned


def _adaptive_pool(public: Any, **options: Any) -> Rule:
    return lambda call, input, output_size: call(public, input, output_size, **options)


def _max_pool(public: Any) -> Rule:
    def pool(
        call: Call,
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
    ) -> Any:
        return call(
            public, input, kernel_size, stride or None, padding, dilation, ceil_mode=ceil_mode, return_indices=True
        )

    return pool


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    RULES[f"{_NN}reflection_pad{_rank}d"] = _edge_padding("reflect", _rank)
    RULES[f"{_NN}replication_pad{_rank}d"] = _edge_padding("replicate", _rank)
    RULES[f"{_NN}upsample_{_linear}{_rank}d"] = _interpolation(_linear)
    RULES[f"{_NN}upsample_nearest{_rank}d"] = _interpolation("nearest")
    RULES[f"{_NN}_upsample_nearest_exact{_rank}d"] = _interpolation("nearest-exact")
RULES[_NN + "upsample_bicubic2d"] = _interpolation("bicubic")
for _name in ("bilinear", "bicubic", "lanczos"):
    RULES[f"{_NN}_upsample_{_name}2d_aa"] = _interpolation(_name, antialias=True)
for _rank in (2, 3):
    RULES[f"{_NN}adaptive_avg_pool{_rank}d"] = _adaptive_pool(getattr(F, f"adaptive_avg_pool{_rank}d"))
    RULES[f"{_NN}adaptive_max_pool{_rank}d"] = _adaptive_pool(
        getattr(F, f"adaptive_max_pool{_rank}d"), return_indices=True
    )
    RULES[f"{_NN}max_pool{_rank}d_with_indices"] = _max_pool(getattr(F, f"max_pool{_rank}d"))


@rule(_NN + "im2col")
def _im2col(call: Call, input: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    return call(F.unfold, input, kernel_size, dilation, padding, stride)


@rule(_NN + "col2im")
def _col2im(
    call: Call, input: Any, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    return call(F.fold, input, output_size, kernel_size, dilation, padding, stride)


# ---- losses ----
# Left out, `reduction` is 0 ("none") in the bindings, although the operators' schemas say 1 ("mean").


def _loss(call: Call, public: Any, input: Any, target: Any, reduction: Any, **options: Any) -> Any:
    # By keyword, because the public functions keep the legacy `size_average` where ATen has `reduction`.
    word = _word(_REDUCTIONS, reduction)
    return call(public, input, target, reduction=word, **options) if word else NotImplemented


def _plain_loss(public: Any) -> Rule:
    return lambda call, input, target, reduction=0: _loss(call, public, input, target, reduction)


for _name in ("l1_loss", "mse_loss", "multilabel_margin_loss", "soft_margin_loss"):
    RULES[_NN + _name] = _plain_loss(getattr(F, _name))


@rule(_NN + "smooth_l1_loss")
def _smooth_l1_loss(call: Call, input: Any, target: Any, reduction: Any = 0, beta: Any = 1.0) -> Any:
    if not _are_numbers(beta) or beta == 0:  # At zero the public function switches to another kernel.
        return NotImplemented
    return _loss(call, F.smooth_l1_loss, input, target, reduction, beta=beta)


@rule(_NN + "huber_loss")
def _huber_loss(call: Call, input: Any, target: Any, reduction: Any = 0, delta: Any = 1.0) -> Any:
    return _loss(call, F.huber_loss, input, target, reduction, delta=delta)


@rule(_NN + "binary_cross_entropy")
def _binary_cross_entropy(call: Call, input: Any, target: Any, weight: Any = None, reduction: Any = 0) -> Any:
    return _loss(call, F.binary_cross_entropy, input, target, reduction, weight=weight)


@rule(_NN + "multi_margin_loss")
def _multi_margin_loss(
    call: Call, input: Any, target: Any, p: Any = 1, margin: Any = 1.0, weight: Any = None, reduction: Any = 0
) -> Any:
    return _loss(call, F.multi_margin_loss, input, target, reduction, p=p, margin=margin, weight=weight)


@rule(_NN + "nll_loss", _NN + "nll_loss2d", _NN + "nll_loss_nd")
def _nll_loss(
    call: Call, input: Any, target: Any, weight: Any = None, reduction: Any = 0, ignore_index: Any = -100
) -> Any:
    return _loss(call, F.nll_loss, input, target, reduction, weight=weight, ignore_index=ignore_index)


@rule(_NN + "cross_entropy_loss")
def _cross_entropy(
    call: Call,
    input: Any,
    target: Any,
    weight: Any = None,
    reduction: Any = 0,
    ignore_index: Any = -100,
    label_smoothing: Any = 0.0,
) -> Any:
    options = {"weight": weight, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return _loss(call, F.cross_entropy, input, target, reduction, **options)


# ---- functions that `torch` wraps in Python ----


def _spread(public: Any) -> Rule:
    """For a public function that takes its tensors one by one."""
    return lambda call, tensors: call(public, *tensors) if isinstance(tensors, (list, tuple)) else NotImplemented


for _name in ("atleast_1d", "atleast_2d", "atleast_3d"):
    RULES[_VF + _name] = _of_one_tensor(getattr(torch, _name))
for _name in ("block_diag", "broadcast_tensors", "cartesian_prod"):
    RULES[_VF + _name] = _spread(getattr(torch, _name))


@rule(_VF + "meshgrid")
def _meshgrid(call: Call, tensors: Any, *, indexing: Any = "ij") -> Any:
    return call(torch.meshgrid, tensors, indexing=indexing)


@rule(_VF + "einsum")
def _einsum(call: Call, equation: Any, tensors: Any, *, path: Any = None) -> Any:
    # With more operands the public function may choose its own order of contraction.
    if path is not None or not isinstance(tensors, (list, tuple)) or len(tensors) > 2:
        return NotImplemented
    return call(torch.einsum, equation, *tensors)


@rule(_VF + "cdist")
def _cdist(call: Call, x1: Any, x2: Any, p: Any = 2.0, compute_mode: Any = None) -> Any:
    word = _word(_DISTANCE_MODES, 0 if compute_mode is None else compute_mode)
    return call(torch.cdist, x1, x2, p, word) if word else NotImplemented


@rule(_VF + "norm")
def _norm(call: Call, input: Any, p: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Any:
    return call(torch.norm, input, p, dim, keepdim, dtype=dtype)


@rule(_VF + "split")
def _split(call: Call, input: Any, split_size: Any, dim: Any = 0) -> Any:
    return call(torch.split, input, split_size, dim)


@rule(_VF + "tensordot")
def _tensordot(call: Call, input: Any, other: Any, dims_self: Any, dims_other: Any) -> Any:
    return call(torch.tensordot, input, other, (dims_self, dims_other))


@rule(_VF + "stft")
def _stft(call: Call, *args: Any, **named: Any) -> Any:
    # The binding prefers the overload that torch.stft mirrors. The other has no `center` and no `pad_mode`, and is
    # chosen only when the seventh argument is no string.
    if len(args) < 7 or isinstance(args[6], str):
        return call(torch.stft, *args, **named)
    if isinstance(args[6], fx.Node):
        return NotImplemented
    return call(torch.stft, *args[:5], False, "reflect", *args[5:], **named)
