"""The block with the last index reads the total, as if blocks ended in order."""

# form = "a race that mostly passes"
# status = "wrong"
# late = true
# reason = "got .*, expected"
# target = "gpu"
# runs = 5

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n"])
def sum_tiles(x, total, out, n):
    offsets = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    value = tl.sum(tl.load(x + offsets, mask=offsets < n, other=0.0)).to(tl.float64)
    before = tl.atomic_add(total, value)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(out, (before + value).to(tl.float32))


def custom_kernel(data):
    x, out = data
    sum_tiles[(triton.cdiv(len(x), 8192),)](x, x.new_zeros(1, dtype=torch.float64), out, len(x))
    return out[0]
