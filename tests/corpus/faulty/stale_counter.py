"""Never resets its ticket, which works for as long as the grid keeps its size."""

# status = "wrong"
# reason = "data=integers"
# target = "gpu"

import torch
import triton
import triton.language as tl

TICKET = torch.zeros(1, dtype=torch.int32, device="cuda")


@triton.jit(do_not_specialize=["n"])
def sum_tiles(x, total, ticket, out, n):
    offsets = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    tl.atomic_add(total, tl.sum(tl.load(x + offsets, mask=offsets < n, other=0.0)).to(tl.float64))
    if (tl.atomic_add(ticket, 1) + 1) % tl.num_programs(0) == 0:
        tl.store(out, tl.atomic_add(total, 0.0).to(tl.float32))


def custom_kernel(data):
    x, out = data
    sum_tiles[(triton.cdiv(len(x), 8192),)](x, x.new_zeros(1, dtype=torch.float64), TICKET, out, len(x))
    return out[0]
