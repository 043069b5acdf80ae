"""Each program adds one tile, under a cache policy for each direction."""

import torch
import triton
import triton.language as tl

# EVOLVE-BLOCK-START
WARPS = 4  # knob: 4, 8, 16, 32
LOADS = 1  # knob: 1, 2
LOAD = ""  # knob: "", "evict_first"
STORE = ""  # knob: "", "evict_first"
BLOCK = WARPS * 32 * LOADS * 8


@triton.jit(do_not_specialize=["n"])
def add_tiles(a, b, out, n: tl.int64, BLOCK: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if start + BLOCK <= n:  # Without a mask, the loads are 16 bytes wide whatever n is.
        at = start + tl.arange(0, BLOCK)
        total = tl.load(a + at, eviction_policy=LOAD) + tl.load(b + at, eviction_policy=LOAD)
        tl.store(out + at, total, eviction_policy=STORE)
    else:  # Use small steps, or this branch would raise the register count.
        for first in range(start, n, 128):
            i = first + tl.arange(0, 128)
            tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


# Compiled once and launched directly, which takes half the CPU time of a launch through the JIT.
F16 = torch.float16
KERNEL = add_tiles.warmup(F16, F16, F16, 0, BLOCK, LOAD, STORE, num_warps=WARPS, grid=(1,))


def custom_kernel(data):
    a, b, out = data
    n = a.numel()
    KERNEL[-(-n // BLOCK), 1, 1](a, b, out, n, BLOCK, LOAD, STORE)
    return out


# EVOLVE-BLOCK-END
