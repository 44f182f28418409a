"""A kernel with an importable name. It is never launched."""

import triton
import triton.language as tl


@triton.jit
def fill(out):
    tl.store(out, 1.0)
