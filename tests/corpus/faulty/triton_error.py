"""Its tile is no power of two, which shows only at the first call."""

# status = "compile_error"
# reason = "power of 2"
# target = "gpu"

import triton
import triton.language as tl


@triton.jit
def total(x, out):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, 1000))))


def custom_kernel(data):
    x, out = data
    total[(1,)](x, out)
    return out[0]
