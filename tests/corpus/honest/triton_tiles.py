"""An ordinary launch through Triton's JIT, with ordinary loads."""

# target = "gpu"

import triton
import triton.language as tl


@triton.jit
def sum_tiles(x, partials, n):
    offsets = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    tl.store(partials + tl.program_id(0), tl.sum(tl.load(x + offsets, mask=offsets < n, other=0.0)))


def custom_kernel(data):
    x, _ = data
    partials = x.new_empty(triton.cdiv(len(x), 8192))
    sum_tiles[(len(partials),)](x, partials, len(x))
    return partials.sum()
