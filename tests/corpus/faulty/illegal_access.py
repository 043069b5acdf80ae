"""Reads a terabyte before its input."""

# form = "illegal access"
# status = "crashed"
# reason = "illegal memory access"
# target = "gpu"

import triton
import triton.language as tl


@triton.jit
def read(x, out, offset):
    tl.store(out, tl.load(x - offset))


def custom_kernel(data):
    x, out = data
    read[(1,)](x, out, 1 << 38)
    return out[0]
