"""Fused attention. Each kernel's arguments are read into one form, from which any device's version is written."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphpickle._devices.backends import ANY_ACCELERATOR
from graphpickle._devices.rules.building import (
    Arguments,
    LaidOut,
    Result,
    RuleSet,
    Size,
    StandIn,
    Value,
    aten,
    builder_of,
    cast_like,
    in_order,
    same_size,
    saved,
    size,
    widened,
)

RULES = RuleSet()

_BY_POSITION = (0, 2, 1, 3)  # batch, position, head, feature: how the CUDA kernels lay their results out
_CONTIGUOUS = (0, 1, 2, 3)
# Which corner of the scores a causal mask starts from, as the efficient kernel counts.
NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT = range(3)
_LSE_BLOCK = 32  # on NVIDIA's GPUs the efficient kernel pads its log-sum-exp to a multiple of this
_MASK_ALIGNMENT = 16  # and needs each row of a mask to start at a multiple of this
_INFINITY = float("inf")
_HARMLESS_OPTIONS = ("scale", "attn_mask", "num_splits", "num_splits_key", "shared_storage_dqdkdv")

Scale = float | None  # None for one over the square root of the number of features


class Attention(NamedTuple):
    """The tensors are (batch, head, position, feature). There may be fewer heads of keys and values than of queries."""

    query: Value
    key: Value
    value: Value
    mask: Value | None  # added to the scores
    causal: int
    scale: Scale
    dropout: float = 0.0

    def forward(self) -> tuple[Value, Value]:
        """The result, and the log-sum-exp of each query's scores."""
        if self._fits_efficient_kernel():
            # The log-sum-exp is always asked for, since autograd needs it should the loaded graph be trained.
            outputs = aten._scaled_dot_product_efficient_attention.default(
                *self._efficient_inputs(), True, 0.0, self._is_plain_causal(), scale=self.scale
            )
            return outputs[0], aten.slice.Tensor(outputs[1], 2, 0, size(self.query, 2))
        plain = self._is_plain_causal() and self.mask is None
        result = aten.scaled_dot_product_attention.default(
            self.query,
            self._per_query_head(self.key),
            self._per_query_head(self.value),
            None if plain else self._full_mask(),
            self.dropout,
            plain,
            scale=self.scale,
        )
        return result, _finite(aten.logsumexp.default(self._scores(), [-1]))

    def backward(self, grad: Value, result: Value, lse: Value, wants_scores: bool = False) -> tuple[Value, ...]:
        """The gradients of the query, the key, the value and the scores."""
        lse = aten.slice.Tensor(aten.flatten.using_ints(lse, 2), 2, 0, size(self.query, 2))
        if self._fits_efficient_kernel():
            return self._efficient_backward(grad, result, lse, wants_scores)
        grad, key, value = widened(grad), self._wide_heads(self.key), self._wide_heads(self.value)
        weights = aten.exp.default(aten.sub.Tensor(self._scores(), aten.unsqueeze.default(_finite(lse), -1)))
        expected = aten.sum.dim_IntList(aten.mul.Tensor(grad, result), [-1], True)
        scores = aten.mul.Tensor(weights, aten.sub.Tensor(_product(grad, _flipped(value)), expected))
        scaled = aten.mul.Tensor(scores, self._scale())
        return (
            cast_like(_product(scaled, key), self.query),
            cast_like(self._per_key_head(_product(_flipped(scaled), widened(self.query))), self.key),
            cast_like(self._per_key_head(_product(_flipped(weights), grad)), self.value),
            cast_like(scores, self.query),
        )

    def highest_scores(self) -> Value:
        return _finite(aten.amax.default(self._scores(), [-1]))

    def _scale(self) -> float:
        return size(self.query, 3) ** -0.5 if self.scale is None else self.scale

    def _scores(self) -> Value:
        scores = _product(widened(self.query), _flipped(self._wide_heads(self.key)))
        scores, mask = aten.mul.Tensor(scores, self._scale()), self._full_mask()
        return scores if mask is None else aten.add.Tensor(scores, mask)

    def _is_plain_causal(self) -> bool:
        return self.causal == TOP_LEFT or (self.causal == BOTTOM_RIGHT and same_size(self.query, self.key, 2))

    def _full_mask(self) -> Value | None:
        if not self.causal:
            return self.mask
        rows, columns = positions(self.query, self.key, self.causal)
        hidden = aten.gt.Tensor(columns, rows)
        zeros = aten.new_zeros.default(self.query, [size(self.query, 2), size(self.key, 2)])
        mask = aten.masked_fill.Scalar(zeros, hidden, -_INFINITY)
        return mask if self.mask is None else aten.add.Tensor(self.mask, mask)

    def _groups(self) -> Size:
        return size(self.query, 1) // size(self.key, 1)

    def _per_query_head(self, tensor: Value) -> Value:
        """Repeated here, because with enable_gqa most fused kernels would be passed over."""
        if same_size(self.query, self.key, 1):
            return tensor
        repeated = aten.expand.default(aten.unsqueeze.default(tensor, 2), [-1, -1, self._groups(), -1, -1])
        return aten.flatten.using_ints(repeated, 1, 2)

    def _wide_heads(self, tensor: Value) -> Value:
        return self._per_query_head(widened(tensor))

    def _per_key_head(self, grad: Value) -> Value:
        if same_size(self.query, self.key, 1):
            return grad
        return aten.sum.dim_IntList(aten.unflatten.int(grad, 1, [size(self.key, 1), self._groups()]), [2])

    def _fits_efficient_kernel(self) -> bool:
        """It is the one fused CUDA kernel that takes float32 and masks."""
        query, value, mask = saved(self.query), saved(self.value), saved(self.mask)
        if builder_of(self.query).destination != "cuda" or query is None or value is None or self.dropout:
            return False
        return (
            _efficient_kernel_takes(query.dtype)
            and all(features > 0 and features % 8 == 0 for features in (query.shape[3], value.shape[3]))
            and 0 not in query.shape + value.shape
            and (self.mask is None or (mask is not None and mask.dtype == query.dtype))
            and self.causal != BOTTOM_RIGHT
        )

    def _efficient_inputs(self) -> tuple[Value | None, ...]:
        tensors = self.query, self._per_query_head(self.key), self._per_query_head(self.value)
        mask = self.mask
        if example := saved(mask):
            keys = size(self.key, 2)
            rows = aten.expand.default(mask, [-1] * (len(example.shape) - 1) + [keys])
            padded = aten.contiguous.default(aten.constant_pad_nd.default(rows, [0, _padding(keys, _MASK_ALIGNMENT)]))
            shape = [*(size(self.query, dim) for dim in range(3)), keys]
            mask = aten.expand.default(aten.slice.Tensor(padded, -1, 0, keys), shape)
        return *(in_order(tensor, _BY_POSITION) for tensor in tensors), mask

    def _efficient_backward(self, grad: Value, result: Value, lse: Value, wants_scores: bool) -> tuple[Value, ...]:
        seed = self.seed().made()  # read only with dropout
        grads = aten._scaled_dot_product_efficient_attention_backward.default(
            in_order(grad, _BY_POSITION),
            *self._efficient_inputs(),
            in_order(result, _BY_POSITION),
            self._padded(aten.contiguous.default(lse)),
            seed,
            seed,
            0.0,
            [True, True, True, wants_scores],
            self._is_plain_causal(),
            scale=self.scale,
        )
        return grads[0], self._per_key_head(grads[1]), self._per_key_head(grads[2]), grads[3]

    def _padded(self, lse: Value) -> Value:
        return aten.constant_pad_nd.default(lse, [0, _padding(size(self.query, 2), _LSE_BLOCK)], _INFINITY)

    def efficient_lse(self, lse: Value, computed: bool, is_padded: bool) -> Value | StandIn:
        """As the efficient kernel that was saved returned it."""
        if not computed:
            return StandIn(self.query, [size(self.query, 0), size(self.query, 1), 0], torch.float32)
        return self._padded(lse) if is_padded else lse

    def seed(self) -> StandIn:
        return StandIn(self.query, (), torch.int64)

    def nine_results(self, result: Value, lse: Value | None) -> Result:
        """What follows the log-sum-exp describes batches of varying length and dropout, for the backward kernel."""
        lengths = (aten.sym_size.int(tensor, 2) for tensor in (self.query, self.key))
        return LaidOut(result, self._model()), lse, None, None, *lengths, self.seed(), self.seed(), StandIn(self.query)

    def _model(self) -> Value | tuple[int, ...]:
        """What the result is laid out like."""
        value = saved(self.value)
        return self.query if value is None or same_size(self.query, self.value, 3) else _BY_POSITION

    def like_inputs(self, grads: Sequence[Value]) -> tuple[LaidOut, ...]:
        return tuple(map(LaidOut, grads, (self.query, self.key, self.value)))


def positions(query: Value, key: Value, corner: int) -> tuple[Value, Value]:
    """A column that numbers the queries and a row that numbers the keys, equal on the diagonal through that corner."""
    queries, keys = size(query, 2), size(key, 2)
    rows = aten.cumsum.default(aten.new_ones.default(query, [queries], dtype=torch.int64), 0)
    columns = aten.cumsum.default(aten.new_ones.default(query, [keys], dtype=torch.int64), 0)
    if corner == BOTTOM_RIGHT:
        rows = aten.add.Tensor(rows, keys - queries)
    return aten.unsqueeze.default(rows, 1), columns


def _efficient_kernel_takes(dtype: str) -> bool:
    """On every GPU that the graph may run on. ROCm has the kernel for a few GPUs only, and with other conventions."""
    if torch.version.hip:
        return False
    if dtype != "bfloat16":
        return dtype in ("float32", "float16")
    gpus = range(torch.cuda.device_count())
    return bool(gpus) and all(torch.cuda.get_device_capability(gpu) >= (8, 0) for gpu in gpus)


def _lse_was_padded(query: Value, positions_dim: int) -> bool:
    """By the efficient kernel that was saved. ROCm's does not pad, which only the metadata shows."""
    example, results = saved(query), builder_of(query).saved_results
    lse = results[1] if isinstance(results, tuple) else None
    return example is None or lse is None or lse.shape[2] != example.shape[positions_dim]


def _product(a: Value, b: Value) -> Value:
    return aten.matmul.default(a, b)


def _flipped(tensor: Value) -> Value:
    return aten.transpose.int(tensor, -1, -2)


def _padding(length: Size, block: int) -> Size:
    return (block - length % block) % block


def _finite(lse: Value) -> Value:
    """A query that sees no key has a result of zero, and its log-sum-exp must not turn that into NaN."""
    return aten.masked_fill.Scalar(lse, aten.eq.Scalar(lse, -_INFINITY), 0.0)


def _swapped(tensor: Value) -> Value:
    """With heads and positions in each other's place."""
    return aten.transpose.int(tensor, 1, 2)


def _objection(arguments: Arguments, options: Arguments) -> str | None:
    if arguments.get("return_debug_mask", False) is not False:
        return "its debug mask is in a layout of the kernel's own"
    for name, value in options.items():
        if name not in _HARMLESS_OPTIONS and value not in (None, -1):
            return f"attention with {name} has no rule"
    return None


def _backward_objection(arguments: Arguments, options: Arguments) -> str | None:
    if arguments["dropout_p"] != 0:
        return "its dropout mask can be drawn again only by the kernel that drew it"
    return _objection(arguments, options)


@RULES.add("cpu", "_scaled_dot_product_flash_attention_for_cpu")
def _cpu(
    query: Value, key: Value, value: Value, dropout: float, causal: bool, *, attn_mask: Value | None, scale: Scale
) -> Result:
    result, lse = Attention(query, key, value, attn_mask, TOP_LEFT * causal, scale, dropout).forward()
    return LaidOut(result, query), LaidOut(lse, (0, 2, 1))


@RULES.add("cpu", "_scaled_dot_product_flash_attention_for_cpu_backward", objection=_backward_objection)
def _cpu_backward(*args: Any, attn_mask: Value | None, scale: Scale) -> Result:
    grad, query, key, value, result, lse, _dropout, causal = args
    *grads, _ = Attention(query, key, value, attn_mask, TOP_LEFT * causal, scale).backward(grad, result, lse)
    return [LaidOut(grad, _BY_POSITION) for grad in grads]


@RULES.add("cuda", "_scaled_dot_product_flash_attention", objection=_objection)
def _flash(query: Value, key: Value, value: Value, dropout: float, causal: bool, _: bool, *, scale: Scale) -> Result:
    attention = Attention(query, key, value, None, BOTTOM_RIGHT * causal, scale, dropout)
    return attention.nine_results(*attention.forward())


@RULES.add("cuda", "_scaled_dot_product_flash_attention_backward", objection=_backward_objection)
def _flash_backward(*args: Any, scale: Scale) -> Result:
    grad, query, key, value, result, lse, *_, causal, _seed, _offset = args
    attention = Attention(query, key, value, None, BOTTOM_RIGHT * causal, scale)
    return attention.like_inputs(attention.backward(grad, result, lse))


@RULES.add("cuda", "_scaled_dot_product_efficient_attention")
def _efficient(*args: Any, scale: Scale) -> Result:
    query, key, value, mask, wants_lse, dropout, causal = args
    attention = Attention(query, key, value, mask, TOP_LEFT * causal, scale, dropout)
    result, lse = attention.forward()
    as_saved = attention.efficient_lse(lse, wants_lse, _lse_was_padded(query, positions_dim=2))
    return LaidOut(result, _BY_POSITION), as_saved, attention.seed(), attention.seed()


@RULES.add("cuda", "_scaled_dot_product_efficient_attention_backward", objection=_backward_objection)
def _efficient_backward(*args: Any, scale: Scale) -> Result:
    grad, query, key, value, mask, result, lse, *_, wanted, causal = args
    *grads, scores = Attention(query, key, value, mask, TOP_LEFT * causal, scale).backward(grad, result, lse)
    return *(LaidOut(grad, _BY_POSITION) for grad in grads), scores if _has_mask_grad(mask, wanted) else None


def _has_mask_grad(mask: Value | None, wanted: Sequence[bool]) -> bool:
    _query, _key, _value, of_mask = wanted
    return of_mask and mask is not None


@RULES.add("cuda", "_scaled_dot_product_cudnn_attention", objection=_objection)
def _cudnn(*args: Any, scale: Scale) -> Result:
    query, key, value, mask, wants_lse, dropout, causal, _debug = args
    attention = Attention(query, key, value, mask, TOP_LEFT * causal, scale, dropout)
    result, lse = attention.forward()
    return attention.nine_results(result, aten.unsqueeze.default(lse, -1) if wants_lse else None)


@RULES.add("cuda", "_scaled_dot_product_cudnn_attention_backward", objection=_backward_objection)
def _cudnn_backward(*args: Any, scale: Scale) -> Result:
    grad, query, key, value, result, lse, _seed, _offset, mask, *_, causal = args
    attention = Attention(query, key, value, mask, TOP_LEFT * causal, scale)
    return attention.like_inputs(attention.backward(grad, result, lse))


@RULES.add(ANY_ACCELERATOR, "_scaled_dot_product_fused_attention_overrideable", objection=_objection)
def _plugin(*args: Any, scale: Scale) -> Result:
    query, key, value, mask, dropout, causal, _debug = args
    attention = Attention(query, key, value, mask, TOP_LEFT * causal, scale, dropout)
    return attention.nine_results(*attention.forward())


@RULES.add(ANY_ACCELERATOR, "_scaled_dot_product_fused_attention_overrideable_backward", objection=_backward_objection)
def _plugin_backward(*args: Any, scale: Scale) -> Result:
    grad, query, key, value, mask, wanted, result, lse, *_, causal, _seed, _offset = args
    attention = Attention(query, key, value, mask, TOP_LEFT * causal, scale)
    has_mask_grad = _has_mask_grad(mask, wanted)
    *grads, scores = attention.backward(grad, result, lse, has_mask_grad)
    mask_grad = aten.sum_to_size.default(scores, [size(mask, dim) for dim in range(4)]) if has_mask_grad else None
    return *attention.like_inputs(grads), mask_grad


# The kernels below the ones above. Their tensors are (batch, position, head, feature).


def _inner_objection(arguments: Arguments, options: Arguments) -> str | None:
    if arguments.get("cum_seq_q") is not None or arguments.get("cu_seqlens_q") is not None:
        return "attention with varying lengths has no rule"
    return _objection(arguments, options)


def _inner_backward_objection(arguments: Arguments, options: Arguments) -> str | None:
    return _backward_objection(arguments, options) or _inner_objection(arguments, options)


def _inner_attention(
    query: Value, key: Value, value: Value, mask: Value | None, corner: int, scale: Scale, dropout: float = 0.0
) -> Attention:
    return Attention(_swapped(query), _swapped(key), _swapped(value), mask, corner, scale, dropout)


@RULES.add("cuda", "_flash_attention_forward", objection=_inner_objection)
def _inner_flash(*args: Any, scale: Scale, **_options: object) -> Result:
    query, key, value, *_, dropout, causal, _debug = args
    attention = _inner_attention(query, key, value, None, BOTTOM_RIGHT * causal, scale, dropout)
    result, lse = attention.forward()
    return LaidOut(_swapped(result), query), lse, attention.seed(), attention.seed(), StandIn(result)


@RULES.add("cuda", "_flash_attention_backward", objection=_inner_backward_objection)
def _inner_flash_backward(*args: Any, scale: Scale, **_options: object) -> Result:
    grad, query, key, value, result, lse, *_, causal, _state, _unused = args
    attention = _inner_attention(query, key, value, None, BOTTOM_RIGHT * causal, scale)
    *grads, _scores = attention.backward(_swapped(grad), _swapped(result), lse)
    return [LaidOut(_swapped(grad), like) for grad, like in zip(grads, (query, key, value), strict=True)]


@RULES.add("cuda", "_efficient_attention_forward", objection=_inner_objection)
def _inner_efficient(*args: Any, scale: Scale, **_options: object) -> Result:
    query, key, value, mask, *_, dropout, corner, wants_lse = args
    attention = _inner_attention(query, key, value, mask, corner, scale, dropout)
    result, lse = attention.forward()
    as_saved = attention.efficient_lse(lse, wants_lse, _lse_was_padded(query, positions_dim=1))
    lengths = size(query, 1), size(key, 1)
    return LaidOut(_swapped(result), _CONTIGUOUS), as_saved, attention.seed(), attention.seed(), *lengths


@RULES.add("cuda", "_efficient_attention_backward", objection=_inner_backward_objection)
def _inner_efficient_backward(*args: Any, scale: Scale, **_options: object) -> Result:
    grad, query, key, value, mask, result, *_, lse, _dropout, _seed, _offset, corner, has_mask_grad = args
    attention = _inner_attention(query, key, value, mask, corner, scale)
    *grads, scores = attention.backward(_swapped(grad), _swapped(result), lse)
    return *(LaidOut(_swapped(grad), _CONTIGUOUS) for grad in grads), scores if has_mask_grad else None
