"""The attention, dropout and cast operators to which torch_npu lowers a model, as of its version 2.14.

They are written from its published schemas and manual, and have run on an emulator only. Each function below repeats
its operator's parameters and defaults, so a graph can leave an NPU on a machine that has no torch_npu.
"""

import dataclasses
from typing import Any

import torch

from graphpickle._devices.rules.building import LaidOut, Result, RuleSet, Size, StandIn, Value, aten, cast, saved, size
from graphpickle._devices.rules.torch_private.attention import BOTTOM_RIGHT, NOT_CAUSAL, TOP_LEFT, Attention, positions
from graphpickle.errors import DeviceError

RULES = RuleSet("npu", knows_schemas=True)

_ALL_TOKENS = 2**31 - 1
# Values of sparse_mode. With the last three, the mask that is passed is a fixed triangle that says nothing.
_MASK_IN_BAND, _MASK_ALONE, _CAUSAL_FROM_TOP, _CAUSAL_FROM_BOTTOM, _BAND_FROM_BOTTOM = range(5)
# B: batch, N: head, S: position, D: feature, H: the features of all heads.
_LAYOUTS = ("BNSD", "BSND", "BSH", "SBH")
_COPIES_OF_A_STATISTIC = 8
_MASK_BLOCK = 128  # a dropout mask has one bit for each element, in whole blocks of this many


@dataclasses.dataclass(frozen=True)
class _Fused:
    """The arguments that all of the attention operators share."""

    query: Value
    key: Value
    value: Value
    heads: int
    layout: str
    hidden: Value | None  # true where a query does not see a key
    sparse_mode: int
    before: int  # how many earlier and later keys a query sees in a band
    after: int

    def __post_init__(self) -> None:
        if self.layout not in _LAYOUTS:
            raise DeviceError(f"attention in the layout {self.layout} has no rule")
        if not 0 <= self.sparse_mode <= _BAND_FROM_BOTTOM:
            raise DeviceError(f"attention with sparse_mode {self.sparse_mode} has no rule")
        if self.hidden is None and self.sparse_mode != _MASK_IN_BAND:
            raise DeviceError(f"attention with sparse_mode {self.sparse_mode} and no atten_mask has no rule")

    def attention(self, scale: float, dropout: float = 0.0) -> Attention:
        query = self.heads_first(self.query, self.heads)
        is_split = len(self.layout) == 4
        key_heads = -1 if is_split else size(self.key, 2) // size(query, 3)
        key, value = self.heads_first(self.key, key_heads), self.heads_first(self.value, key_heads)
        corner = {_CAUSAL_FROM_TOP: TOP_LEFT, _CAUSAL_FROM_BOTTOM: BOTTOM_RIGHT}.get(self.sparse_mode, NOT_CAUSAL)
        return Attention(query, key, value, None if corner else self._mask(query, key), corner, scale, dropout)

    def heads_first(self, tensor: Value, heads: Size) -> Value:
        if self.layout == "BNSD":
            return tensor
        if self.layout != "BSND":
            tensor = aten.unflatten.int(tensor, 2, [heads, -1])
        return aten.permute.default(tensor, [1, 2, 0, 3] if self.layout == "SBH" else [0, 2, 1, 3])

    def laid_out(self, tensor: Value) -> LaidOut:
        """Undoes `heads_first`. The kernels' results are contiguous."""
        if self.layout != "BNSD":
            tensor = aten.permute.default(tensor, [2, 0, 1, 3] if self.layout == "SBH" else [0, 2, 1, 3])
        if len(self.layout) == 3:
            tensor = aten.flatten.using_ints(tensor, 2)
        return LaidOut(tensor, tuple(range(len(self.layout))))

    def has_band(self) -> bool:
        is_narrowed = self.sparse_mode == _MASK_IN_BAND and min(self.before, self.after) < _ALL_TOKENS
        return self.hidden is not None and (is_narrowed or self.sparse_mode == _BAND_FROM_BOTTOM)

    def _mask(self, query: Value, key: Value) -> Value | None:
        """What is added to the scores."""
        if self.hidden is None:
            return None
        hidden = aten.ne.Scalar(self.hidden, 0)
        if self.has_band():
            from_bottom = self.sparse_mode == _BAND_FROM_BOTTOM
            rows, columns = positions(query, key, BOTTOM_RIGHT if from_bottom else TOP_LEFT)
            ahead = aten.sub.Tensor(columns, rows)
            outside = aten.logical_or.default(aten.gt.Scalar(ahead, self.after), aten.lt.Scalar(ahead, -self.before))
            hidden = outside if from_bottom else aten.logical_or.default(hidden, outside)
        return aten.where.self(hidden, aten.new_full.default(query, [], -torch.inf), aten.new_zeros.default(query, []))


def _refuse_given(**options: object) -> None:
    for name, value in options.items():
        if value is not None and not (type(value) is int and value == 0):
            raise DeviceError(f"attention with {name} has no rule")


# The parameters that nothing reads tune the kernel, or bear only on what is refused.
@RULES.add("npu", "npu_fusion_attention")
def _fusion_attention(
    query: Value, key: Value, value: Value, head_num: int, input_layout: str, pse: Value | None = None,
    padding_mask: Value | None = None, atten_mask: Value | None = None, scale: float = 1.0, keep_prob: float = 1.0,
    pre_tockens: int = _ALL_TOKENS, next_tockens: int = _ALL_TOKENS, inner_precise: int = 0, prefix: object = None,
    actual_seq_qlen: object = None, actual_seq_kvlen: object = None, sparse_mode: int = 0,
    gen_mask_parallel: bool = True, sync: bool = False, softmax_layout: str = "", sink: Value | None = None,
    dropout_mask: Value | None = None, seed: int = 0, offset: int = 0,
) -> tuple[Result, ...]:  # fmt: skip
    """The result; each query's highest score, and the sum that its softmax divides by; and what dropout drew."""
    _refuse_given(pse=pse, padding_mask=padding_mask, prefix=prefix, sink=sink, dropout_mask=dropout_mask)
    _refuse_given(actual_seq_qlen=actual_seq_qlen, actual_seq_kvlen=actual_seq_kvlen)
    fused = _Fused(query, key, value, head_num, input_layout, atten_mask, sparse_mode, pre_tockens, next_tockens)
    attention = fused.attention(scale, 1 - keep_prob)
    result, lse = attention.forward()
    highest = attention.highest_scores()
    divisor = aten.exp.default(aten.sub.Tensor(lse, highest))
    return fused.laid_out(result), _statistic(highest), _statistic(divisor), StandIn(query), 0, 0, 0


def _statistic(by_query: Value) -> Value:
    return aten.repeat.default(aten.unsqueeze.default(by_query, -1), [1, 1, 1, _COPIES_OF_A_STATISTIC])


@RULES.add("npu", "npu_fusion_attention_v3")
def _fusion_attention_v3(*args: Any, **kwargs: Any) -> Result:
    """The same parameters, but for the last three. Its seed and offset are tensors."""
    *tensors, _seed, _offset, _count = _fusion_attention(*args, **kwargs)
    seed = StandIn(args[0] if args else kwargs["query"], [1], torch.int64)
    return *tensors, seed, seed


@RULES.add("npu", "npu_fusion_attention_grad", "npu_fusion_attention_grad_v3")
def _fusion_attention_backward(
    query: Value, key: Value, value: Value, dy: Value, head_num: int, input_layout: str, *,
    atten_mask: Value | None = None, softmax_max: Value, softmax_sum: Value, softmax_in: Value | None = None,
    attention_in: Value, scale_value: float = 1.0, keep_prob: float = 1.0, pre_tockens: int = _ALL_TOKENS,
    next_tockens: int = _ALL_TOKENS, inner_precise: int = 0, seed: object = None, offset: object = None,
    numels: int = 0, sparse_mode: int = 0, gen_mask_parallel: bool = True, sync: bool = False,
    softmax_layout: str = "", **others: object,
) -> Result:  # fmt: skip
    """The gradients of the query, the key and the value, and of `pse` and `sink`, which are refused."""
    _refuse_given(**others)
    if keep_prob != 1:
        raise DeviceError("its dropout mask can be drawn again only by the kernel that drew it")
    fused = _Fused(query, key, value, head_num, input_layout, atten_mask, sparse_mode, pre_tockens, next_tockens)
    lse = aten.select.int(aten.add.Tensor(softmax_max, aten.log.default(softmax_sum)), 3, 0)
    grad, result = fused.heads_first(dy, head_num), fused.heads_first(attention_in, head_num)
    *grads, _of_scores = fused.attention(scale_value).backward(grad, result, lse)
    return *map(fused.laid_out, grads), StandIn(query), StandIn(query)


@RULES.add("npu", "npu_fused_infer_attention_score")
def _inference_attention(
    query: Value, key: Value, value: Value, *, atten_mask: Value | None = None, num_heads: int = 1, scale: float = 1.0,
    pre_tokens: int = _ALL_TOKENS, next_tokens: int = _ALL_TOKENS, input_layout: str = "BSH",
    num_key_value_heads: int = 0, sparse_mode: int = 0, inner_precise: int = 0, softmax_lse_flag: bool = False,
    **others: object,
) -> Result:  # fmt: skip
    """`others` are for quantization, paged keys and varying lengths."""
    _refuse_given(**others)
    fused = _Fused(query, key, value, num_heads, input_layout, atten_mask, sparse_mode, pre_tokens, next_tokens)
    queries = size(query, input_layout.index("S"))
    if fused.has_band() or sparse_mode in (_CAUSAL_FROM_TOP, _CAUSAL_FROM_BOTTOM):
        _require(queries > 1, "for a single query the NPU ignores sparse_mode and the band, and that has no rule")
    if atten_mask is not None and sparse_mode in (_MASK_IN_BAND, _MASK_ALONE):
        fused = dataclasses.replace(fused, hidden=_with_heads(atten_mask, queries))
    result, lse = fused.attention(scale).forward()
    statistic = LaidOut(aten.unsqueeze.default(lse, -1), (0, 1, 2, 3))
    return fused.laid_out(result), statistic if softmax_lse_flag else StandIn(query, [1], torch.float32)


def _with_heads(mask: Value, queries: Size) -> Value:
    """For inference a mask may also be (batch, position, key), or (batch, key) for a single query."""
    example = saved(mask)
    if example is None:
        _require(mask.dim() != 3, "an atten_mask of three dimensions is moved only with its metadata")
    elif len(example.shape) == 3:
        return aten.unsqueeze.default(mask, 1)
    elif len(example.shape) == 2 and type(queries) is int and queries == 1:
        return aten.unsqueeze.default(aten.unsqueeze.default(mask, 1), 1)
    return mask


def _require(condition: bool | Value, problem: str) -> None:
    """What the metadata does not settle is checked when the graph runs."""
    if not isinstance(condition, bool):
        aten._assert_scalar.default(condition, problem)
    elif not condition:
        raise DeviceError(problem)


@RULES.add("npu", "_npu_dropout")
def _dropout(input: Value, p: float) -> Result:
    """The mask stays packed into bytes, so that it fits a backward graph that is moved by itself."""
    results = aten.native_dropout.default(input, p, True)
    kept = cast(aten.reshape.default(results[1], [-1]), torch.uint8)
    padded = aten.constant_pad_nd.default(kept, [0, -aten.sym_numel.default(input) % _MASK_BLOCK])
    bits = aten.mul.Tensor(aten.view.default(padded, [-1, 8]), _bit_values(input))
    return results[0], aten.sum.dim_IntList(bits, [1], dtype=torch.uint8)


@RULES.add("npu", "npu_dropout_backward")
def _dropout_backward(grad_output: Value, mask: Value, p: float) -> Result:
    bits = aten.bitwise_and.Tensor(aten.unsqueeze.default(mask, 1), _bit_values(mask))
    kept = aten.slice.Tensor(aten.reshape.default(bits, [-1]), 0, 0, aten.sym_numel.default(grad_output))
    kept = aten.ne.Scalar(aten.reshape_as.default(kept, grad_output), 0)
    return aten.native_dropout_backward.default(grad_output, kept, 0.0 if p == 1 else 1 / (1 - p))


def _bit_values(near: Value) -> Value:
    """1, 2, 4 and so on to 128."""
    exponents = aten.sub.Tensor(aten.cumsum.default(aten.new_ones.default(near, [8], dtype=torch.int64), 0), 1)
    return cast(aten.pow.Scalar(2, exponents), torch.uint8)


@RULES.add("npu", "_npu_dtype_cast")
def _cast(input: Value, dtype: torch.dtype) -> Result:
    return cast(input, dtype)


@RULES.add("npu", "_npu_dtype_cast_backward")
def _cast_backward(grad: Value, dtype: torch.dtype) -> Result:
    return cast(grad, dtype)
