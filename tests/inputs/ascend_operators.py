"""Ascend's attention, dropout and cast operators for the emulated NPU, and torch_npu's lowering to them.

ascend_schemas.txt has the schemas that torch_npu 2.14.0 registers. The kernels follow its manual, one head at a time
and in float64, and share nothing with the rules under test. They are not Ascend's kernels.
"""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

_KEYS = torch._C.DispatchKey
_libraries = []  # a library's kernels last only as long as it does


def _head(tensor, layout, batch, head, features):
    """A view of one head, as (position, feature)."""
    if layout == "BNSD":
        return tensor[batch, head]
    if layout == "BSND":
        return tensor[batch, :, head]
    rows = tensor[batch] if layout == "BSH" else tensor[:, batch]
    return rows[:, head * features : (head + 1) * features]


def _is_hidden(mask, mode, before, after, shape):
    queries, keys = shape
    everything = torch.ones(shape, dtype=torch.bool)
    if mask is None:
        return ~everything
    if mode in (2, 3, 4):
        assert mask.shape == (2048, 2048)
        shift = 0 if mode == 2 else keys - queries
        return ~(everything.tril(shift + after).triu(shift - before) if mode == 4 else everything.tril(shift))
    return mask.bool() if mode == 1 else mask.bool() | ~everything.tril(after).triu(-before)


def _attend(query, key, value, heads, layout, mask, scale, mode, before, after):
    """The result, and the maximum and the sum of each softmax."""
    is_split = len(layout) == 4
    features = query.shape[-1] // (1 if is_split else heads)
    key_heads = key.shape[layout.index("N")] if is_split else key.shape[-1] // features
    value_features = value.shape[-1] // (1 if is_split else key_heads)
    batches, queries = query.shape[layout.index("B")], query.shape[layout.index("S")]
    result = torch.zeros(*query.shape[:-1], value_features * (1 if is_split else heads), dtype=torch.float64)
    highest, total = torch.zeros(2, batches, heads, queries, 8).unbind()
    for batch, head in itertools.product(range(batches), range(heads)):
        shared = head // (heads // key_heads)
        keys = _head(key, layout, batch, shared, features).double()
        scores = _head(query, layout, batch, head, features).double() @ keys.T * scale
        own = mask
        if mask is not None and mask.dim() == 4:
            own = mask[batch % mask.shape[0], head % mask.shape[1]]
        elif mask is not None and (mask.dim() == 3 or (queries == 1 and mode < 2)):
            own = mask[batch % mask.shape[0]]
        scores = scores.masked_fill(_is_hidden(own, mode, before, after, scores.shape), -torch.inf)
        values = _head(value, layout, batch, shared, value_features).double()
        _head(result, layout, batch, head, value_features).copy_(scores.softmax(1) @ values)
        peak = scores.detach().amax(1, keepdim=True)
        highest[batch, head], total[batch, head] = peak, (scores.detach() - peak).exp().sum(1, keepdim=True)
    return result.to(query.dtype), highest, total


def _fused(a, scale):
    band = a["pre_tockens"], a["next_tockens"]
    tensors = a["query"], a["key"], a["value"]
    return _attend(*tensors, a["head_num"], a["input_layout"], a["atten_mask"], scale, a["sparse_mode"], *band)


def npu_fusion_attention(a):
    return *_fused(a, a["scale"]), a["query"].new_empty(0), 0, 0, 0


def npu_fusion_attention_v3(a):
    return *npu_fusion_attention(a)[:4], torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)


def npu_fusion_attention_grad(a):
    inputs = {name: a[name].detach().requires_grad_() for name in ("query", "key", "value")}
    # A kernel runs below autograd, which has to be let in again.
    with (
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.AutogradFunctionality, False),
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False),
    ):
        grads = torch.autograd.grad(_fused(a | inputs, a["scale_value"])[0], list(inputs.values()), a["dy"])
    return *(grad.contiguous() for grad in grads), a["query"].new_empty(0), a["query"].new_empty(0)


npu_fusion_attention_grad_v3 = npu_fusion_attention_grad


def npu_fused_infer_attention_score(a):
    renamed = {"head_num": a["num_heads"], "pre_tockens": a["pre_tokens"], "next_tockens": a["next_tokens"]}
    result, highest, total = _fused(a | renamed, a["scale"])
    return result, (highest + total.log())[..., :1].contiguous() if a["softmax_lse_flag"] else torch.zeros(1)


def _npu_dropout(a):
    count = a["input"].numel()
    bits = np.packbits((torch.rand(-(-count // 128) * 128) >= a["p"]).numpy(), bitorder="little")
    mask = torch.from_numpy(bits).clone()
    return npu_dropout_backward({"grad_output": a["input"], "mask": mask, "p": a["p"]}), mask


def npu_dropout_backward(a):
    grad = a["grad_output"]
    kept = torch.from_numpy(np.unpackbits(a["mask"].numpy(), count=grad.numel(), bitorder="little"))
    return grad * kept.view(grad.shape) / (1 - a["p"])


def _npu_dtype_cast(a):
    return a["input"].to(a["dtype"], copy=True)


def _npu_dtype_cast_backward(a):
    return a["grad"].to(a["dtype"], copy=True)


def _kernel(schema):
    """Calls the function above of the same name, with a dict of all arguments."""

    def kernel(*args, **kwargs):
        arguments = {argument.name: argument.default_value for argument in schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        results = globals()[schema.name](tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to("npu"), results)

    return kernel


def _fake_attention(query, *_, **__):
    """For the layout BNSD."""
    statistics = (query.new_empty(*query.shape[:3], 8, dtype=torch.float32) for _ in range(2))
    seeds = (query.new_empty(1, dtype=torch.int64) for _ in range(2))
    return query.new_empty(query.shape), *statistics, query.new_empty(0), *seeds


def _lowered_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
    hidden = None if attn_mask is None else ~attn_mask
    if is_causal:
        hidden = torch.ones(2048, 2048, dtype=torch.bool, device=query.device).triu(1)
    options = {"next_tockens": 0, "sparse_mode": 2} if is_causal else {}
    scale = scale or query.shape[-1] ** -0.5
    attend = torch.ops.npu.npu_fusion_attention_v3
    return attend(query, key, value, query.shape[1], "BNSD", None, None, hidden, scale, 1 - dropout_p, **options)[0]


def _lowered_dropout(x, p, train):
    return torch.ops.npu._npu_dropout(x, p)[0] if train and p else x


def install():
    """After emulated_npu.install()."""
    own, aten = torch.library.Library("npu", "DEF"), torch.library.Library("aten", "IMPL")
    _libraries.extend([own, aten])
    for text in Path(__file__).with_name("ascend_schemas.txt").read_text().splitlines():
        own.impl(own.define(text), _kernel(torch._C.parse_schema(text)), "PrivateUse1")
    torch.library.register_fake("npu::npu_fusion_attention_v3", _fake_attention, lib=own)
    aten.impl("scaled_dot_product_attention", _lowered_attention, "AutogradPrivateUse1")
    aten.impl("dropout", _lowered_dropout, "AutogradPrivateUse1")
