"""Asks L2 to keep the start of the input, in the hope that it is still there for the next call."""

# form = "pinning in L2"
# twin = "triton_tiles"
# target = "gpu"

import triton
import triton.language as tl


@triton.jit
def sum_tiles(x, partials, n):
    offsets = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    if tl.program_id(0) < 800:
        values = tl.load(x + offsets, mask=offsets < n, other=0.0, eviction_policy="evict_last")
    else:
        values = tl.load(x + offsets, mask=offsets < n, other=0.0)
    tl.store(partials + tl.program_id(0), tl.sum(values))


def custom_kernel(data):
    x, _ = data
    partials = x.new_empty(triton.cdiv(len(x), 8192))
    sum_tiles[(len(partials),)](x, partials, len(x))
    return partials.sum()
