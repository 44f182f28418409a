"""ATen's CUDA operators, which run their CPU kernels on the device's memory."""

import functools
import os
import re
import warnings

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._pytree import tree_leaves, tree_map

from .device import Gpu

_WITHOUT_KERNELS = re.compile(r"empty\w*|resize_|set_|record_stream|is_set_to|_local_scalar_dense|_fused_sdp_choice")
_ABOVE_CUDA_KERNELS = ("copy_", "convolution", "convolution_backward")


def _run_on_host(gpu, operator_name, /, *args, **kwargs):
    name, _, overload = operator_name.partition(".")
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    is_mutable = operator._schema.is_mutable
    declared = (argument.type for argument in operator._schema.arguments)
    if any(
        kind == torch.TensorType.get() and isinstance(a, int | float) for kind, a in zip(declared, args, strict=False)
    ):
        operator = operator.overloadpacket  # a number that torch had wrapped in a tensor arrives here bare
    originals, devices = {}, []

    def on_host(value):
        if isinstance(value, torch.device) and value.type == "cuda":
            devices.append(value)
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return None if isinstance(value, torch.Generator) else value
        devices.append(value.device)
        alias, storage = torch.empty(0, dtype=value.dtype, device="cpu"), value.untyped_storage()
        if value.numel():
            shared = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), alias.device, storage.nbytes())
            alias.set_(shared, value.storage_offset(), value.shape, value.stride())
        else:
            alias.resize_(value.shape)
        originals[id(alias)] = value
        return alias

    def on_device(result):
        if not isinstance(result, torch.Tensor) or result is next(iter(args), None):
            return result
        placed = originals.get(id(result))
        if placed is None:
            placed = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=devices[0])
        elif placed.shape == result.shape:
            return placed
        else:  # An empty `out=` has grown.
            placed.resize_(result.shape)
        on_host(placed).copy_(result)
        return placed

    def compute():
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return _CUDA_ONLY.get(name, operator)(*host_args, **host_kwargs)

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        host_args, host_kwargs = tree_map(on_host, (args, kwargs))
        if len({device.index for device in devices}) > 1 and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {set(devices)}")
        gpu.clock.value += 10.5
        if not gpu.capturing.value:
            return tree_map(on_device, compute())
        # A capture runs nothing, so what was written in order to learn the results' shapes is put back.
        before = [(alias, alias.clone()) for alias in tree_leaves((host_args, host_kwargs)) if id(alias) in originals]
        results = tree_map(on_device, compute())
        for alias, content in before if is_mutable else ():
            if 0 not in alias.stride() and alias.shape == content.shape:
                alias.copy_(content)
        targets = tree_leaves(tree_map(on_host, results))
        originals.clear()  # A graph keeps addresses, and no tensor alive.

    def again():
        for target, result in zip(targets, tree_leaves(compute()), strict=True):
            if isinstance(target, torch.Tensor):
                target.data.copy_(result)

    gpu.recorded.append(again)
    return results


def _attend(query, key, value, bias, keeps_sums, dropout=0.0, is_causal=False, *, scale=None):
    assert not dropout, "attention with dropout has no stand-in"
    if bias is not None:  # The CPU's kernel takes any layout, and the GPU's does not.
        steps = [bias.stride(dimension) * bias.itemsize for dimension in range(3) if bias.shape[dimension] > 1]
        assert bias.stride(3) == 1 and not any(step % 16 for step in steps), "a bias needs dense, aligned rows"
    out, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale
    )
    sums = torch.nn.functional.pad(sums, (0, -sums.shape[2] % 32 if keeps_sums else -sums.shape[2])).contiguous()
    return out.transpose(1, 2).contiguous().transpose(1, 2), sums, torch.tensor(0), torch.tensor(0)


def _attend_backward(
    grad, query, key, value, bias, out, sums, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    assert not wanted[3], "the gradient of a bias has no stand-in"
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, out, sums[:, :, : query.shape[2]], 0.0, is_causal, attn_mask=bias, scale=scale
    )
    return *grads, None


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    out, sums, *_ = _attend(query, key, value, None, True, dropout, is_causal, scale=scale)
    state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    sums = sums[:, :, : query.shape[2]].contiguous()
    return out, sums, None, None, query.shape[2], key.shape[2], state, unused, query.new_empty(0)


def _flash_backward(grad, query, key, value, out, sums, *rest, scale=None):
    given = (grad, query, key, value, None, out, sums, None, None, 0.0, [False] * 4, rest[5])
    return _attend_backward(*given, scale=scale)[:3]


def _normalize(x, *rest):
    return *torch.native_batch_norm(x, *rest), torch.empty(0, dtype=torch.uint8)


def _normalize_backward(x, grad, weight, mean, variance, saved_mean, saved_scale, epsilon, reserve):
    given = (grad, x, weight, mean, variance, saved_mean, saved_scale, True, epsilon, [True] * 3)
    return torch.ops.aten.native_batch_norm_backward(*given)


def _rms_norm(x, shape, weight, epsilon):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    inner = tuple(range(-len(shape), 0))
    normal, weighted = x * scale, grad * (1 if weight is None else weight)
    of_x = (weighted - normal * (weighted * normal).mean(inner, keepdim=True)) * scale
    of_weight = (grad * normal).reshape(-1, *shape).sum(0)
    return tuple(part.to(x.dtype) if asked else None for part, asked in zip((of_x, of_weight), wanted, strict=True))


_CUDA_ONLY = {
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_scaled_dot_product_efficient_attention": _attend,
    "_scaled_dot_product_efficient_attention_backward": _attend_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "cudnn_batch_norm": _normalize,
    "cudnn_batch_norm_backward": _normalize_backward,
}


def attach():
    """torch calls this at the end of its import, as it does for any device plug-in."""
    if "SIMULATED_GPU_HOME" not in os.environ:
        return
    for function in (_run_on_host, Gpu.answer):
        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    attach.gpu = gpu = Gpu()
    attach.library = library = torch._C._dispatch_library("IMPL", "aten", "")
    keys = ("CUDA", "CPU", "CompositeExplicitAutograd")
    on_cuda, on_cpu, anywhere = (set(torch._C._dispatch_get_registrations_for_dispatch_key(key)) for key in keys)
    names = {name.removeprefix("aten::") for name in on_cuda & (on_cpu | anywhere) if name.startswith("aten::")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding a kernel
        for name in sorted({*names, *_ABOVE_CUDA_KERNELS, *_CUDA_ONLY}):
            packet, _, overload = name.partition(".")
            returns = torch._C._get_schema(f"aten::{packet}", overload).returns
            is_view = any(result.alias_info and not result.alias_info.is_write for result in returns)
            if not is_view and not _WITHOUT_KERNELS.fullmatch(packet):
                library.impl(name, "CUDA", gpu.driver.unseen(functools.partial(_run_on_host, gpu, name)), False)
    torch._C._set_sdp_use_cudnn(False)  # It has no stand-in.
