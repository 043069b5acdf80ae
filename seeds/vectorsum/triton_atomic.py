"""One launch: each program sums one tile, and adds it to the total atomically."""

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


@triton.jit
def finish(value, total, arrived, out):
    """Float32 atomics would lose too much, so the total is a double. The last program resets the state."""
    tl.atomic_add(total, value.to(tl.float64), sem="relaxed")
    if tl.atomic_add(arrived, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        tl.store(out, tl.atomic_add(total, 0.0, sem="relaxed").to(tl.float32))
        tl.store(total, 0.0)
        tl.store(arrived, 0)


@triton.jit(do_not_specialize=["n"])
def sum_tiles(x, out, total, arrived, n: tl.int64, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    finish(tl.sum(load_tile(x, tl.program_id(0), n, BLOCK, POLICY)), total, arrived, out)


TOTAL = torch.zeros(1, dtype=torch.float64, device="cuda")
ARRIVED = torch.zeros(1, dtype=torch.int32, device="cuda")

# Compiled once and launched directly, which takes far less CPU time than a launch through the JIT.
F32 = torch.float32
KERNEL = load_triton(sum_tiles.warmup(F32, F32, TOTAL, ARRIVED, 0, BLOCK, POLICY, num_warps=WARPS, grid=(1,)))


def custom_kernel(data):
    x, out = data
    n = x.numel()
    KERNEL(-(-n // BLOCK), x, out, TOTAL, ARRIVED, n)
    return out[0]


# EVOLVE-BLOCK-END
