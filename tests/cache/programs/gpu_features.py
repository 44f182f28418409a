"""What people compile on a GPU. The arguments choose from FEATURES, and each is compared with eager."""

import os
import sys

import torch
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

FACTOR = tl.constexpr(int(os.environ.get("FACTOR", 2)))


@triton.jit
def scaled(value):
    return value * FACTOR


@triton.autotune([triton.Config({"block": 16}), triton.Config({"block": 32})], key=[])
@triton.jit
def scale(source, out, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + offsets, scaled(tl.load(source + offsets)))


def launch(kernel, x):
    out = torch.empty_like(x)
    kernel[lambda meta: (x.numel() // meta["block"],)](x, out)
    return out


@torch.library.triton_op("features::scale", mutates_args=())
def scale_operator(x: torch.Tensor) -> torch.Tensor:
    return launch(torch.library.wrap_triton(scale), x)


def check(function, reference=None, shape=(1, 2, 16, 16), has_backward=False, calls=1, **options):
    def results(run, x):
        output = run(x)
        return output.clone(), torch.autograd.grad(output.sum(), x) if has_backward else None

    fast = torch.compile(function, **options)
    for _ in range(calls):
        x = torch.randn(shape, device="cuda", requires_grad=has_backward)
        torch.testing.assert_close(results(fast, x), results(reference or function, x), rtol=2e-2, atol=2e-2)


def attention():
    check(lambda x: scaled_dot_product_attention(x, x, x, is_causal=True))
    check(lambda x: scaled_dot_product_attention(x[:, :, :1], x, x))


def flex():
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 16, 16, device="cuda")
    check(
        lambda x: flex_attention(x, x * 2, x + 1, block_mask=mask),
        lambda x: scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True),
        has_backward=True,
    )


def cond():
    check(
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
        lambda x: x.sin() if x.sum() > 0 else x.cos(),
        has_backward=True,
    )


def own_kernels():
    check(lambda x: launch(scale, x + 1), lambda x: (x + 1) * FACTOR.value)
    check(lambda x: scale_operator(x), lambda x: x * FACTOR.value)


def cuda_graphs():
    check(lambda x: (x @ x).tanh(), calls=4, mode="reduce-overhead")
    manager = torch._inductor.cudagraph_trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False)
    assert list(manager.get_roots())


def max_autotune():
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    check(lambda x: ((x @ x.cos()).tanh() @ x).sin().softmax(-1), shape=(16, 16), options=options)  # Two templates.


FEATURES = {feature.__name__: feature for feature in (attention, flex, cond, own_kernels, cuda_graphs, max_autotune)}

torch.manual_seed(0)  # Only the branch of `cond` that the builder takes is tuned there.
torch.cuda.set_device(int(os.environ.get("GPU", 0)))
for name in sys.argv[1:]:
    FEATURES[name]()
