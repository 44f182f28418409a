"""Kernels with importable names."""

import torch
import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out, 1.0)


@triton.jit
def double(source, out, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + offsets, tl.load(source + offsets) * 2)


def doubled(x):
    """For a matrix whose width is 64."""
    out = torch.empty_like(x)
    double[(x.shape[0],)](x, out, block=64)
    return out + 1
