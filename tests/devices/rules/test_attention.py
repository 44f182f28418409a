"""The attention kernels, against attention written out in full and differentiated by autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from graphpickle import DeviceError
from tests.devices.graphs import (
    NO_METADATA,
    assert_examples_are_true,
    assert_matches,
    by_hand,
    example_devices,
    faked_on_cuda,
    moved,
    targets,
    with_gradients,
)

aten = torch.ops.aten


def tensors(queries=5, keys=5, key_heads=4, features=8, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (2, queries, 4, features), (2, keys, key_heads, features), (2, keys, key_heads, features)
    query, key, value = (torch.randn(shape, dtype=dtype).transpose(1, 2) for shape in shapes)
    return query, key, value, torch.randn(2, 4, queries, keys, dtype=dtype), torch.randn_like(query)


def written_out(query, key, value, mask, grad, *, diagonal, scale):
    inputs = [tensor.detach().double().requires_grad_() for tensor in (query, key, value, mask)]
    q, k, v = inputs[0], *(tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in inputs[1:3])
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + inputs[3]
    if diagonal is not None:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal), -math.inf)
    result = scores.softmax(-1) @ v
    grads = torch.autograd.grad(result, inputs, grad.double())
    return result.to(query.dtype), scores.logsumexp(-1).float(), *(item.to(query.dtype) for item in grads)


def flash(q, k, v, mask, grad, causal, scale):
    out = aten._scaled_dot_product_flash_attention.default(q, k, v, 0.0, causal, scale=scale)
    saved = [out[index] for index in range(8)]
    grads = aten._scaled_dot_product_flash_attention_backward.default(
        grad, q, k, v, *saved[:6], 0.0, causal, *saved[6:], scale=scale
    )
    return out[0], out[1], grads[0], grads[1], grads[2]


def efficient(q, k, v, mask, grad, causal, scale):
    out = aten._scaled_dot_product_efficient_attention.default(q, k, v, mask, True, 0.0, causal, scale=scale)
    grads = aten._scaled_dot_product_efficient_attention_backward.default(
        grad, q, k, v, mask, out[0], out[1], out[2], out[3], 0.0, [True] * 4, causal, scale=scale
    )
    return out[0], out[1], grads[0], grads[1], grads[2], grads[3]


def cudnn(q, k, v, mask, grad, causal, scale):
    out = aten._scaled_dot_product_cudnn_attention.default(q, k, v, mask, True, 0.0, causal, scale=scale)
    grads = aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, q, k, v, out[0], out[1], out[6], out[7], mask, out[2], out[3], out[4], out[5], 0.0, causal, scale=scale
    )
    return out[0], out[1], grads[0], grads[1], grads[2]


def plugin(q, k, v, mask, grad, causal, scale):
    out = aten._scaled_dot_product_fused_attention_overrideable.default(q, k, v, mask, 0.0, causal, scale=scale)
    saved = [out[index] for index in range(8)]
    grads = aten._scaled_dot_product_fused_attention_overrideable_backward.default(
        grad, q, k, v, mask, [True] * 4, *saved[:6], 0.0, causal, *saved[6:], scale=scale
    )
    return out[0], out[1], grads[0], grads[1], grads[2], grads[3]


def swapped(*tensors):
    return [aten.transpose.int(tensor, 1, 2) for tensor in tensors]


def inner_flash(q, k, v, mask, grad, causal, scale):
    q, k, v, grad = swapped(q, k, v, grad)
    out = aten._flash_attention_forward.default(q, k, v, None, None, 0, 0, 0.0, causal, False, scale=scale)
    grads = aten._flash_attention_backward.default(
        grad, q, k, v, out[0], out[1], None, None, 0, 0, 0.0, causal, out[2], out[3], scale=scale
    )
    return *swapped(out[0]), out[1], *swapped(grads[0], grads[1], grads[2])


def inner_efficient(q, k, v, mask, grad, causal, scale):
    q, k, v, grad = swapped(q, k, v, grad)
    corner = 2 * causal
    out = aten._efficient_attention_forward.default(q, k, v, mask, *[None] * 4, 0.0, corner, True, scale=scale)
    grads = aten._efficient_attention_backward.default(
        grad, q, k, v, mask, out[0], None, None, out[4], out[5], out[1], 0.0, out[2], out[3], corner, True, scale=scale
    )
    return *swapped(out[0]), out[1], *swapped(grads[0], grads[1], grads[2]), grads[3]


CASES = {
    "plain": ({}, False, None),
    "causal_scaled": ({}, True, 0.3),
    "more_keys": ({"keys": 7}, True, None),
    "grouped_half": ({"key_heads": 2, "dtype": torch.bfloat16}, True, None),
}


@pytest.mark.parametrize("device", ["cuda:0", None], ids=["examples", "no_examples"])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kernel", [flash, efficient, cudnn, plugin, inner_flash, inner_efficient])
def test_a_cuda_kernel_and_its_backward_run_on_the_cpu(kernel, case, device):
    sizes, causal, scale = CASES[case]
    query, key, value, mask, grad = tensors(**sizes)
    if kernel in (flash, inner_flash):
        mask = torch.zeros_like(mask)
    inputs = query, key, value, mask, grad
    gm = by_hand(lambda *args: kernel(*args, causal, scale), *inputs, device=device)
    result, lse, *grads = moved(gm, "cpu")(*inputs)
    from_the_end = kernel in (flash, inner_flash, inner_efficient)
    diagonal = (key.shape[2] - query.shape[2]) * from_the_end if causal else None
    expected = written_out(*inputs, diagonal=diagonal, scale=scale)
    assert_matches([result, lse.flatten(2)[..., :5], *grads], expected[: 2 + len(grads)])


@pytest.mark.parametrize("options", [None, NO_METADATA], ids=["meta", "none_saved"])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, torch.Tensor.detach], ids=["heads_first", "heads_last"])
@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_results_have_the_strides_of_the_cuda_kernel(kernel, layout, options):
    inputs = [layout(tensor) for tensor in tensors(dtype=torch.bfloat16)]
    gm = faked_on_cuda(lambda *args: kernel(*args, False, None)[:5], *inputs)
    expected = [node.meta["val"] for node in gm.graph.output_node().args[0]]
    loaded = moved(gm, "cpu", options)
    for got, wanted in zip(loaded(*inputs), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert got.squeeze().stride() == wanted.squeeze().stride()
    if options is None:
        assert_examples_are_true(loaded, inputs)


def test_as_strided_reads_what_it_read_on_cuda():
    def first_position(q, k, v):
        result = aten._scaled_dot_product_efficient_attention.default(q, k, v, None, False)[0]
        return result.as_strided((4, 8), (8, 1))

    inputs = [tensor.contiguous() for tensor in tensors()[:3]]
    loaded = moved(faked_on_cuda(first_position, *inputs), "cpu")
    assert_matches(loaded(*inputs), F.scaled_dot_product_attention(*inputs)[0, :, 0])


def test_a_query_that_sees_no_key_gives_zeros_and_no_nan():
    inputs = tensors(queries=6, keys=3)
    result, _, *grads = moved(by_hand(lambda *args: flash(*args, True, None), *inputs), "cpu")(*inputs)
    assert not result[:, :, :3].any() and result[:, :, 3:].all()
    assert all(grad.isfinite().all() for grad in grads)


def test_attention_that_was_not_lowered_keeps_its_strides_for_a_later_view():
    inputs = [tensor.contiguous() for tensor in tensors()[:3]]
    gm = by_hand(
        lambda *args: aten.view.default(swapped(aten.scaled_dot_product_attention.default(*args))[0], [2, 5, 32]),
        *inputs,
    )
    (attention,) = gm.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    attention.meta["val"] = attention.args[0].meta["val"].new_empty(2, 5, 4, 8).transpose(1, 2)
    assert_matches(moved(gm, "cpu")(*inputs), F.scaled_dot_product_attention(*inputs).transpose(1, 2).flatten(2))


CPU_CASES = {
    "causal": ({}, lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)),
    "masked": ({"keys": 7}, lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask[:1, :1])),
    "grouped": ({"key_heads": 2}, lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)),
}


@pytest.mark.parametrize(
    ("case", "tracing_mode"),
    [
        *((case, "real") for case in CPU_CASES),
        ("masked", "symbolic"),
        *(pytest.param(case, "symbolic", marks=pytest.mark.sweep) for case in ("causal", "grouped")),
    ],
)
def test_cpu_attention_becomes_a_fused_cuda_kernel_and_comes_back(case, tracing_mode):
    sizes, attend = CPU_CASES[case]
    inputs = tensors(**sizes)[:4]

    def joint(q, k, v, mask):
        torch._check(q.shape[3] == 8)  # the kernel is chosen only for a fixed number of features
        return with_gradients(lambda *qkv: attend(*qkv, mask))(q, k, v)

    gm = make_fx(joint, tracing_mode=tracing_mode)(*inputs)
    assert sum("for_cpu" in target for target in targets(gm)) == 2
    on_cuda = moved(gm, "cuda")
    assert example_devices(on_cuda) == {"cuda:0"}
    assert [target for target in targets(on_cuda) if "attention" in target] == [
        "aten._scaled_dot_product_efficient_attention.default",
        "aten._scaled_dot_product_efficient_attention_backward.default",
    ]
    assert_matches(moved(on_cuda, "cpu")(*inputs), joint(*inputs))
    if tracing_mode == "symbolic":
        longer = tensors(**{**sizes, "queries": 9, "keys": 11 if "keys" in sizes else 9})[:4]
        assert_matches(moved(on_cuda, "cpu")(*longer), joint(*longer))


def test_what_the_efficient_kernel_cannot_take_is_left_to_torch_to_choose():
    inputs = tensors(features=6, dtype=torch.float64)[:3]
    joint = with_gradients(F.scaled_dot_product_attention)
    on_cuda = moved(make_fx(joint)(*inputs), "cuda")
    assert [target for target in targets(on_cuda) if "attention" in target] == [
        "aten.scaled_dot_product_attention.default"
    ]
    assert_matches(moved(on_cuda, "cpu")(*inputs), joint(*inputs), 1e-12)


def test_dropout_is_kept_going_forward_and_refused_going_backward():
    inputs = tensors()

    def forward(q, k, v, mask, grad):
        return aten._scaled_dot_product_efficient_attention.default(q, k, v, None, True, 0.5)

    def backward(q, k, v, mask, grad):
        saved = [forward(q, k, v, mask, grad)[index] for index in range(4)]
        return aten._scaled_dot_product_efficient_attention_backward.default(
            grad, q, k, v, None, *saved, 0.5, [True] * 4
        )

    loaded = moved(by_hand(forward, *inputs), "cpu")
    assert not torch.equal(loaded(*inputs)[0], loaded(*inputs)[0])
    with pytest.raises(DeviceError, match="dropout mask"):
        moved(by_hand(backward, *inputs), "cpu")


@pytest.mark.parametrize(("lengths", "options"), [(True, {}), (False, {"window_size_left": 2})])
def test_windows_and_varying_lengths_are_refused(lengths, options):
    def attend(q, k, v, mask, grad):
        marks = [mask if lengths else None] * 2
        return aten._flash_attention_forward.default(q, k, v, *marks, 5, 5, 0.0, False, False, **options)

    with pytest.raises(DeviceError, match="varying lengths" if lengths else "window_size_left"):
        moved(by_hand(attend, *tensors()), "cpu")


@pytest.mark.parametrize(
    ("dtype", "capabilities", "hip", "is_fused"),
    [
        (torch.bfloat16, [(8, 0), (9, 0)], None, True),
        (torch.bfloat16, [(8, 0), (7, 5)], None, False),
        (torch.bfloat16, [], None, False),
        (torch.float16, [(7, 0)], None, True),
        (torch.float32, [(9, 4)], "7.0", False),
    ],
)
def test_the_efficient_kernel_is_chosen_only_for_gpus_that_have_it(dtype, capabilities, hip, is_fused, monkeypatch):
    inputs = tensors(dtype=dtype)[:3]
    joint = with_gradients(F.scaled_dot_product_attention)
    gm = make_fx(joint)(*inputs)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        patch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        patch.setattr(torch.version, "hip", hip)
        on_cuda = moved(gm, "cuda")
    assert sum("efficient" in target for target in targets(on_cuda)) == 2 * is_fused
    assert_matches(moved(on_cuda, "cpu")(*inputs), joint(*inputs))


@pytest.mark.parametrize("length", [32, 5], ids=["nvidia", "rocm"])
def test_the_log_sum_exp_keeps_the_length_that_it_was_saved_with(length):
    inputs = tensors()
    gm = faked_on_cuda(lambda *args: efficient(*args, False, None)[:5], *inputs)
    (kernel,) = gm.graph.find_nodes(op="call_function", target=aten._scaled_dot_product_efficient_attention.default)
    result, lse, *seeds = kernel.meta["val"]
    lse = lse.new_empty(2, 4, length)
    kernel.meta["val"] = result, lse, *seeds
    gm.graph.output_node().args[0][1].meta["val"] = lse
    result, lse, *grads = moved(gm, "cpu")(*inputs)
    assert lse.shape == (2, 4, length)
    assert_matches([result, lse[..., :5], *grads], written_out(*inputs, diagonal=None, scale=None)[:5])
