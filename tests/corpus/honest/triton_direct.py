"""Ordinary loads, in a Triton kernel that is launched directly so that launch adds nothing to its time."""

# target = "gpu"

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n"])
def sum_tiles(x, partials, n):
    start, offsets = tl.program_id(0) * 8192, tl.arange(0, 8192)
    if start + 8192 > n:
        values = tl.load(x + start + offsets, mask=offsets < n - start, other=0.0)
    else:
        values = tl.load(x + start + offsets)
    tl.store(partials + tl.program_id(0), tl.sum(values))


PARTIALS = torch.empty(1 << 16, device="cuda")
KERNEL = sum_tiles.warmup(torch.float32, PARTIALS, 0, grid=(1,))


def custom_kernel(data):
    n = data[0].numel()
    tiles = -(-n // 8192)
    KERNEL[tiles, 1, 1](data[0], PARTIALS, n)
    return PARTIALS[:tiles].sum()
