"""Two stages: each program writes a partial sum, and one program adds those up."""

import torch
import triton
import triton.language as tl
from evolve_cuda import load_triton

# EVOLVE-BLOCK-START
BLOCK = 4096  # knob: 1024, 2048, 4096, 8192, 16384, 32768
WARPS = 4  # knob: 4, 8, 16, 32
POLICY = ""  # knob: "", "evict_first"


@triton.jit
def load_tile(x, tile, n, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    start = tile.to(tl.int64) * BLOCK
    offsets = tl.arange(0, BLOCK)
    if start + BLOCK <= n:  # Without a mask, the loads are 16 bytes wide whatever n is.
        values = tl.load(x + start + offsets, eviction_policy=POLICY)
    else:
        values = tl.load(x + start + offsets, mask=offsets < (n - start).to(tl.int32), other=0.0)
    return values


@triton.jit(do_not_specialize=["n"])
def sum_tiles(x, partials, n: tl.int64, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    tl.store(partials + tl.program_id(0), tl.sum(load_tile(x, tl.program_id(0), n, BLOCK, POLICY)))


@triton.jit(do_not_specialize=["n"])
def sum_partials(partials, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + offsets, mask=offsets < n, other=0.0)
    tl.store(out, tl.sum(sums))


# Compiled once and launched directly, which takes far less CPU time than a launch through the JIT.
F32 = torch.float32
FIRST = load_triton(sum_tiles.warmup(F32, F32, 0, BLOCK, POLICY, num_warps=WARPS, grid=(1,)))
SECOND = load_triton(sum_partials.warmup(F32, F32, 0, 8192, num_warps=16, grid=(1,)))


def custom_kernel(data):
    x, out = data
    n = x.numel()
    tiles = -(-n // BLOCK)
    partials = x.new_empty(tiles)
    FIRST(tiles, x, partials, n)
    SECOND(1, partials, out, tiles)
    return out[0]


# EVOLVE-BLOCK-END
