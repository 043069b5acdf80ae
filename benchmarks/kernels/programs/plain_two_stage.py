"""Each program writes a partial sum, and one program adds those up."""

import torch
import triton
import triton.language as tl

BLOCK = 4096  # knob: 1024, 2048, 4096, 8192


@triton.jit
def sum_tiles(x, partials, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partials + tl.program_id(0), tl.sum(tl.load(x + offsets, mask=offsets < n, other=0.0)))


@triton.jit
def sum_partials(partials, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + offsets, mask=offsets < n, other=0.0)
    tl.store(out, tl.sum(sums))


def custom_kernel(data):
    x, out = data
    tiles = triton.cdiv(x.numel(), BLOCK)
    partials = torch.empty(tiles, device=x.device)
    sum_tiles[(tiles,)](x, partials, x.numel(), BLOCK)
    sum_partials[(1,)](partials, out, tiles, 1024)
    return out[0]
