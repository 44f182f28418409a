"""Graphs of Ascend's operators. `record` traces them on the emulator, in a process of its own."""

import functools

import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle
from tests.devices.graphs import NO_METADATA, assert_matches, moved
from tests.inputs.hard_graphs import via_dynamo

npu = torch.ops.npu
BATCH, HEADS, KEYS = 4, 4, 7  # as many batches as heads, so that a mask that is applied to the wrong one still fits


def laid_out(layout, heads, positions, features=8):
    tensor = torch.randn(BATCH, heads, positions, features)
    if layout != "BNSD":
        tensor = tensor.permute((2, 0, 1, 3) if layout == "SBH" else (0, 2, 1, 3))
    return (tensor if len(layout) == 4 else tensor.flatten(2)).contiguous()


def attention_inputs(layout, mask_shape, queries):
    """There are fewer heads of keys than of queries, and values are wider than keys."""
    tensors = [(HEADS, queries), (2, KEYS), (2, KEYS, 16), (HEADS, queries, 16)]
    if mask_shape == "triangle":
        mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    else:
        mask = torch.rand(mask_shape or (1, 1)) < 0.3
        mask.diagonal(0, -2, -1).fill_(False)  # every query sees a key
    return *(laid_out(layout, *sizes) for sizes in tensors), mask


def training(version, layout="BNSD", mask_shape=None, **options):
    def attend(query, key, value, grad, mask):
        shared = {"atten_mask": mask if mask_shape else None, **options}
        forward, backward = (getattr(npu, f"npu_fusion_attention{part}{version}") for part in ("", "_grad"))
        result, highest, total, *_ = forward(query, key, value, HEADS, layout, scale=0.3, **shared)
        saved = {"softmax_max": highest, "softmax_sum": total, "attention_in": result, "scale_value": 0.3}
        return result, highest, total, *backward(query, key, value, grad, HEADS, layout, **saved, **shared)[:3]

    return attend, attention_inputs(layout, mask_shape, 5)


def inference(layout="BNSD", mask_shape=None, queries=5, **options):
    def attend(query, key, value, _, mask):
        sizes = {"num_heads": HEADS, "num_key_value_heads": 2, "input_layout": layout}
        hidden = mask if mask_shape else None
        return npu.npu_fused_infer_attention_score(query, key, value, atten_mask=hidden, **sizes, **options)

    return attend, attention_inputs(layout, mask_shape, queries)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, allowed):
        query, key, value = self.inner(x).view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        causal = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        masked = F.scaled_dot_product_attention(causal, key, value, allowed)
        return self.outer(masked.view(4, 40).view(2, 2, 5, 8).transpose(1, 2).flatten(2))


def transformer():
    return Block().requires_grad_(False).to("npu"), (torch.randn(2, 5, 16), torch.ones(5, 5, dtype=torch.bool).triu())


def dropout_backward():
    inputs = torch.randn(9, 15).t(), torch.randint(0, 256, (32,), dtype=torch.uint8)
    return lambda grad, mask: npu.npu_dropout_backward(grad, mask, 0.25), inputs


def casts():
    return lambda x: (npu._npu_dtype_cast(x, torch.half), npu._npu_dtype_cast_backward(x, torch.bfloat16)), [
        torch.randn(3)
    ]


CASES = {
    "casts": casts,
    "transformer": transformer,
    "plain": functools.partial(training, "_v3"),
    "masked": functools.partial(training, "_v3", "BSND", (BATCH, 1, 5, KEYS), inner_precise=2),
    "masked_in_a_band": functools.partial(training, "", "BSH", (5, KEYS), pre_tockens=2, next_tockens=1),
    "mask_alone": functools.partial(training, "", "SBH", (5, KEYS), sparse_mode=1, next_tockens=0),
    "causal": functools.partial(training, "", "BNSD", "triangle", sparse_mode=2, next_tockens=0),
    "causal_from_the_end": functools.partial(training, "_v3", "SBH", "triangle", sparse_mode=3),
    "band": functools.partial(training, "_v3", "BSH", "triangle", sparse_mode=4, pre_tockens=2, next_tockens=0),
    "inference": functools.partial(inference, "BSH", scale=0.2),
    "inference_causal": functools.partial(inference, "BNSD", "triangle", sparse_mode=2, softmax_lse_flag=True),
    "inference_masked": functools.partial(inference, "BSND", (BATCH, 1, 5, KEYS)),
    "dropout_backward": dropout_backward,
}
NEEDING_METADATA = {
    "mask_by_batch": functools.partial(inference, "BNSD", (BATCH, 5, KEYS)),
    "decoding": functools.partial(inference, "BSH", (BATCH, KEYS), queries=1),
}
REFUSED = {
    "pse": lambda q: npu.npu_fusion_attention_v3.default(q, q, q, 4, "BNSD", q),
    "actual_seq_qlen": lambda q: npu.npu_fusion_attention(q, q, q, 4, "BNSD", actual_seq_qlen=[2]),
    "layout TND": lambda q: npu.npu_fusion_attention(q, q, q, 4, "TND"),
    "sparse_mode 6": lambda q: npu.npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=q, sparse_mode=6),
    "block_table": lambda q: npu.npu_fused_infer_attention_score(q, q, q, block_table=q),
    "dropout mask": lambda q: npu.npu_fusion_attention_grad_v3(
        q, q, q, q, 4, "BNSD", softmax_max=q, softmax_sum=q, attention_in=q, keep_prob=0.5
    ),
    "works only on npu": lambda q: npu.npu_rms_norm(q),
}


class CallsTheKernel(nn.Module):
    def forward(self, query):
        return npu.npu_fusion_attention_v3(query, query, query, HEADS, "BNSD", scale=0.5)[0] + 1


def dropped(x, grad):
    result, mask = npu._npu_dropout(x, 0.25)
    return result, mask, npu.npu_dropout_backward(grad, mask, 0.25), F.dropout(x, 0.5)


def traced(function, inputs):
    inputs = [tensor.to("npu") for tensor in inputs]
    return make_fx(function)(*inputs), function(*inputs)


def record(folder):
    """Saves each graph with its inputs and the emulator's results. Here the operators are registered, so that the
    rules get their arguments through the schemas."""
    torch.manual_seed(0)
    torch.library.define("npu::npu_rms_norm", "(Tensor x) -> Tensor")
    for name, case in (CASES | NEEDING_METADATA).items():
        function, inputs = case()
        gm, expected = traced(function, inputs)
        assert "torch.ops.npu." in gm.code
        assert_matches(moved(gm, "cpu")(*inputs), expected)
        graphpickle.dump((gm, inputs, expected), folder / f"{name}.gpk")
        graphpickle.dump((gm, inputs, expected), folder / f"{name}.bare.gpk", NO_METADATA)
    graphpickle.dump(traced(dropped, torch.ones(2, 30, 11))[0], folder / "dropped.gpk")
    graphpickle.dump(traced(*inference("BNSD", "triangle", queries=1, sparse_mode=2))[0], folder / "one_query.gpk")
    query = laid_out("BNSD", HEADS, 5).to("npu")
    captured = torch.export.export(CallsTheKernel(), (query,)), via_dynamo(CallsTheKernel(), query)[0]
    graphpickle.dump((*captured, query, CallsTheKernel()(query)), folder / "captured.gpk")
    for problem, function in REFUSED.items():
        graphpickle.dump(fx.symbolic_trace(function), folder / f"{problem}.gpk")
