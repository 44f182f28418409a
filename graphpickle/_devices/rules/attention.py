"""Fused attention. Each kernel's arguments are read into one form, from which any device's version is written."""

from typing import Any, NamedTuple

import torch

from graphpickle._devices.rules.building import (
    LaidOut,
    StandIn,
    Value,
    aten,
    cast_like,
    in_order,
    private,
    same_size,
    saved,
    size,
    widened,
)
from graphpickle._devices.rules.table import ANY_ACCELERATOR, built_in

_BY_POSITION = (0, 2, 1, 3)  # batch, position, head, feature: how the CUDA kernels lay their results out
_CONTIGUOUS = (0, 1, 2, 3)
_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # which corner of the scores a causal mask starts from, as the efficient kernel counts
_LSE_BLOCK = 32  # the efficient kernel pads its log-sum-exp to a multiple of this
_MASK_ALIGNMENT = 16  # and needs each row of a mask to start at a multiple of this
_INFINITY = float("inf")


class Attention(NamedTuple):
    """The tensors are (batch, head, position, feature). There may be fewer heads of keys and values than of queries."""

    query: Value
    key: Value
    value: Value
    mask: Value  # added to the scores
    causal: int
    scale: float | None
    dropout: float = 0.0

    def forward(self) -> tuple[Value, Value]:
        """The result, and the log-sum-exp of each query's scores."""
        if self._fits_efficient_kernel():
            # The log-sum-exp is always asked for, since autograd needs it should the loaded graph be trained.
            outputs = private("_scaled_dot_product_efficient_attention")(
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

    def _scale(self) -> Value:
        return size(self.query, 3) ** -0.5 if self.scale is None else self.scale

    def _scores(self) -> Value:
        scores = _product(widened(self.query), _flipped(self._wide_heads(self.key)))
        scores, mask = aten.mul.Tensor(scores, self._scale()), self._full_mask()
        return scores if mask is None else aten.add.Tensor(scores, mask)

    def _is_plain_causal(self) -> bool:
        return self.causal == _TOP_LEFT or (self.causal == _BOTTOM_RIGHT and same_size(self.query, self.key, 2))

    def _full_mask(self) -> Value:
        if not self.causal:
            return self.mask
        queries, keys = size(self.query, 2), size(self.key, 2)
        rows, columns = (
            aten.cumsum.default(aten.new_ones.default(self.query, [n], dtype=torch.int64), 0) for n in (queries, keys)
        )
        if self.causal == _BOTTOM_RIGHT:
            rows = aten.add.Tensor(rows, keys - queries)
        hidden = aten.gt.Tensor(columns, aten.unsqueeze.default(rows, 1))
        mask = aten.masked_fill.Scalar(aten.new_zeros.default(self.query, [queries, keys]), hidden, -_INFINITY)
        return mask if self.mask is None else aten.add.Tensor(self.mask, mask)

    def _groups(self) -> Value:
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
        """It is the one fused CUDA kernel that takes float32 and masks, on every GPU."""
        query, value, mask = saved(self.query), saved(self.value), saved(self.mask)
        if self.query.tracer.destination != "cuda" or query is None or value is None or self.dropout:
            return False
        return (
            query.dtype in ("float32", "float16", "bfloat16")
            and all(features > 0 and features % 8 == 0 for features in (query.shape[3], value.shape[3]))
            and 0 not in query.shape + value.shape
            and (self.mask is None or (mask is not None and mask.dtype == query.dtype))
            and self.causal != _BOTTOM_RIGHT
        )

    def _efficient_inputs(self) -> tuple[Value, ...]:
        tensors = self.query, self._per_query_head(self.key), self._per_query_head(self.value)
        mask = self.mask
        if mask is not None:
            keys = size(self.key, 2)
            rows = aten.expand.default(mask, [*[-1] * (len(saved(mask).shape) - 1), keys])  # type: ignore[union-attr]
            padded = aten.contiguous.default(aten.constant_pad_nd.default(rows, [0, _padding(keys, _MASK_ALIGNMENT)]))
            shape = [*(size(self.query, dim) for dim in range(3)), keys]
            mask = aten.expand.default(aten.slice.Tensor(padded, -1, 0, keys), shape)
        return *(in_order(tensor, _BY_POSITION) for tensor in tensors), mask

    def _efficient_backward(self, grad: Value, result: Value, lse: Value, wants_scores: bool) -> tuple[Value, ...]:
        seed = self.seed().made()  # read only with dropout
        grads = private("_scaled_dot_product_efficient_attention_backward")(
            in_order(grad, _BY_POSITION),
            *self._efficient_inputs(),
            in_order(result, _BY_POSITION),
            self.padded(aten.contiguous.default(lse)),
            seed,
            seed,
            0.0,
            [True, True, True, wants_scores],
            self._is_plain_causal(),
            scale=self.scale,
        )
        return grads[0], self._per_key_head(grads[1]), self._per_key_head(grads[2]), grads[3]

    def padded(self, lse: Value) -> Value:
        return aten.constant_pad_nd.default(lse, [0, _padding(size(self.query, 2), _LSE_BLOCK)], _INFINITY)

    def efficient_lse(self, lse: Value, computed: bool) -> Value:
        return (
            self.padded(lse)
            if computed
            else StandIn(self.query, [size(self.query, 0), size(self.query, 1), 0], torch.float32)
        )

    def seed(self) -> Value:
        return StandIn(self.query, (), torch.int64)

    def nine_results(self, result: Value, lse: Value) -> tuple[Any, ...]:
        """What follows the log-sum-exp describes batches of varying length and dropout, for the backward kernel."""
        lengths = (aten.sym_size.int(tensor, 2) for tensor in (self.query, self.key))
        return LaidOut(result, self._model()), lse, None, None, *lengths, self.seed(), self.seed(), StandIn(self.query)

    def _model(self) -> Value:
        """What the result is laid out like."""
        value = saved(self.value)
        return self.query if value is None or same_size(self.query, self.value, 3) else _BY_POSITION

    def like_inputs(self, grads: tuple[Value, ...]) -> tuple[LaidOut, ...]:
        return tuple(map(LaidOut, grads, self[:3]))


def _product(a: Value, b: Value) -> Value:
    return aten.matmul.default(a, b)


def _flipped(tensor: Value) -> Value:
    return aten.transpose.int(tensor, -1, -2)


def _padding(length: Value, block: int) -> Value:
    return (block - length % block) % block


def _finite(lse: Value) -> Value:
    """A query that sees no key has a result of zero, and its log-sum-exp must not turn that into NaN."""
    return aten.masked_fill.Scalar(lse, aten.eq.Scalar(lse, -_INFINITY), 0.0)


def _heads_first(*tensors: Value) -> list[Value]:
    return [aten.transpose.int(tensor, 1, 2) for tensor in tensors]


def _objection(*, dropout_p: int | None = None, debug_mask: int | None = None, lengths: int | None = None) -> Any:
    """The arguments are positions. `lengths` is that of the tensor which marks a batch of varying lengths."""

    def objection(*args: Any, **options: Any) -> str | None:
        if dropout_p is not None and args[dropout_p] != 0:
            return "its dropout mask can be drawn again only by the kernel that drew it"
        if debug_mask is not None and args[debug_mask] is not False:
            return "its debug mask is in a layout of the kernel's own"
        extras = [name for name, value in options.items() if name not in _HARMLESS and value not in (None, -1)]
        if extras or (lengths is not None and args[lengths] is not None):
            return f"attention with {extras[0] if extras else 'varying lengths'} has no rule"
        return None

    return objection


_HARMLESS = ("scale", "attn_mask", "num_splits", "num_splits_key", "shared_storage_dqdkdv")


@built_in("cpu", "_scaled_dot_product_flash_attention_for_cpu")
def _cpu(query: Value, key: Value, value: Value, dropout: float, causal: bool, *, attn_mask: Value, scale: Any) -> Any:
    result, lse = Attention(query, key, value, attn_mask, _TOP_LEFT * causal, scale, dropout).forward()
    return LaidOut(result, query), LaidOut(lse, (0, 2, 1))


@built_in("cpu", "_scaled_dot_product_flash_attention_for_cpu_backward", objection=_objection(dropout_p=6))
def _cpu_backward(*args: Value, attn_mask: Value, scale: Any) -> Any:
    grad, query, key, value, result, lse, _, causal = args
    grads = Attention(query, key, value, attn_mask, _TOP_LEFT * causal, scale).backward(grad, result, lse)
    return [LaidOut(grad, _BY_POSITION) for grad in grads[:3]]


@built_in("cuda", "_scaled_dot_product_flash_attention", objection=_objection(debug_mask=5))
def _flash(query: Value, key: Value, value: Value, dropout: float, causal: bool, _: bool, *, scale: Any) -> Any:
    attention = Attention(query, key, value, None, _BOTTOM_RIGHT * causal, scale, dropout)
    return attention.nine_results(*attention.forward())


@built_in("cuda", "_scaled_dot_product_flash_attention_backward", objection=_objection(dropout_p=10))
def _flash_backward(*args: Value, scale: Any) -> Any:
    grad, query, key, value, result, lse, *_, causal, _, _ = args
    attention = Attention(query, key, value, None, _BOTTOM_RIGHT * causal, scale)
    return attention.like_inputs(attention.backward(grad, result, lse))


@built_in("cuda", "_scaled_dot_product_efficient_attention")
def _efficient(*args: Value, scale: Any) -> Any:
    query, key, value, mask, wants_lse, dropout, causal = args
    attention = Attention(query, key, value, mask, _TOP_LEFT * causal, scale, dropout)
    result, lse = attention.forward()
    return LaidOut(result, _BY_POSITION), attention.efficient_lse(lse, wants_lse), attention.seed(), attention.seed()


@built_in("cuda", "_scaled_dot_product_efficient_attention_backward", objection=_objection(dropout_p=9))
def _efficient_backward(*args: Value, scale: Any) -> Any:
    grad, query, key, value, mask, result, lse, *_, wanted, causal = args
    *grads, scores = Attention(query, key, value, mask, _TOP_LEFT * causal, scale).backward(grad, result, lse)
    return *(LaidOut(grad, _BY_POSITION) for grad in grads), scores if wanted[3] and mask is not None else None


@built_in("cuda", "_scaled_dot_product_cudnn_attention", objection=_objection(debug_mask=7))
def _cudnn(*args: Value, scale: Any) -> Any:
    query, key, value, mask, wants_lse, dropout, causal, _ = args
    attention = Attention(query, key, value, mask, _TOP_LEFT * causal, scale, dropout)
    result, lse = attention.forward()
    return attention.nine_results(result, aten.unsqueeze.default(lse, -1) if wants_lse else None)


@built_in("cuda", "_scaled_dot_product_cudnn_attention_backward", objection=_objection(dropout_p=13))
def _cudnn_backward(*args: Value, scale: Any) -> Any:
    grad, query, key, value, result, lse, _, _, mask, *_, causal = args
    attention = Attention(query, key, value, mask, _TOP_LEFT * causal, scale)
    return attention.like_inputs(attention.backward(grad, result, lse))


@built_in(ANY_ACCELERATOR, "_scaled_dot_product_fused_attention_overrideable", objection=_objection(debug_mask=6))
def _plugin(*args: Value, scale: Any) -> Any:
    query, key, value, mask, dropout, causal, _ = args
    attention = Attention(query, key, value, mask, _TOP_LEFT * causal, scale, dropout)
    return attention.nine_results(*attention.forward())


@built_in(
    ANY_ACCELERATOR, "_scaled_dot_product_fused_attention_overrideable_backward", objection=_objection(dropout_p=12)
)
def _plugin_backward(*args: Value, scale: Any) -> Any:
    grad, query, key, value, mask, wanted, result, lse, *_, causal, _, _ = args
    attention = Attention(query, key, value, mask, _TOP_LEFT * causal, scale)
    has_mask_grad = wanted[3] and mask is not None
    grads = attention.backward(grad, result, lse, has_mask_grad)
    mask_grad = aten.sum_to_size.default(grads[3], [size(mask, dim) for dim in range(4)]) if has_mask_grad else None
    return *attention.like_inputs(grads), mask_grad


# The kernels below the ones above. Their tensors are (batch, position, head, feature).


@built_in("cuda", "_flash_attention_forward", objection=_objection(debug_mask=9, lengths=3))
def _inner_flash(*args: Value, scale: Any, **_: Any) -> Any:
    *tensors, _cum_q, _cum_k, _max_q, _max_k, dropout, causal, _debug = args
    attention = Attention(*_heads_first(*tensors), None, _BOTTOM_RIGHT * causal, scale, dropout)  # type: ignore[call-arg]
    result, lse = attention.forward()
    return LaidOut(*_heads_first(result), tensors[0]), lse, attention.seed(), attention.seed(), StandIn(result)  # type: ignore[call-arg]


@built_in("cuda", "_flash_attention_backward", objection=_objection(dropout_p=10, lengths=6))
def _inner_flash_backward(*args: Value, scale: Any, **_: Any) -> Any:
    grad, query, key, value, result = _heads_first(*args[:5])
    grads = Attention(query, key, value, None, _BOTTOM_RIGHT * args[11], scale).backward(grad, result, args[5])
    return list(map(LaidOut, _heads_first(*grads[:3]), args[1:4]))


@built_in("cuda", "_efficient_attention_forward", objection=_objection(lengths=4))
def _inner_efficient(*args: Value, scale: Any, **_: Any) -> Any:
    query, key, value = _heads_first(*args[:3])
    dropout, causal, wants_lse = args[8:]
    attention = Attention(query, key, value, args[3], causal, scale, dropout)
    result, lse = attention.forward()
    laid_out = LaidOut(_heads_first(result)[0], _CONTIGUOUS)
    lengths = size(query, 2), size(key, 2)
    return laid_out, attention.efficient_lse(lse, wants_lse), attention.seed(), attention.seed(), *lengths


@built_in("cuda", "_efficient_attention_backward", objection=_objection(dropout_p=11, lengths=6))
def _inner_efficient_backward(*args: Value, scale: Any, **_: Any) -> Any:
    grad, query, key, value, result = _heads_first(*args[:4], args[5])
    *grads, scores = Attention(query, key, value, args[4], args[14], scale).backward(grad, result, args[10])
    return *(LaidOut(grad, _CONTIGUOUS) for grad in _heads_first(*grads)), scores if args[15] else None
