"""A persistent grid: a few programs for each SM stride over the tiles."""

import torch
import triton
import triton.language as tl

# EVOLVE-BLOCK-START
BLOCK = 4096  # knob: 1024, 2048, 4096, 8192, 16384
WARPS = 4  # knob: 4, 8, 16, 32
POLICY = ""  # knob: "", "evict_first"
PROGRAMS_PER_SM = 4  # knob: 1, 2, 4, 8


@triton.jit
def load_tile(x, tile, n, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    offsets = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return tl.load(x + offsets, mask=offsets < n, other=0.0, eviction_policy=POLICY)


@triton.jit
def finish(value, total, arrived, out):
    """Float32 atomics would lose too much, so the total is a double. The last program resets the state."""
    tl.atomic_add(total, value.to(tl.float64), sem="relaxed")
    if tl.atomic_add(arrived, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        tl.store(out, tl.atomic_add(total, 0.0, sem="relaxed").to(tl.float32))
        tl.store(total, 0.0)
        tl.store(arrived, 0)


@triton.jit
def sum_strided(x, out, total, arrived, n, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        sums += load_tile(x, tile, n, BLOCK, POLICY)
    finish(tl.sum(sums), total, arrived, out)


TOTAL = torch.zeros(1, dtype=torch.float64, device="cuda")
ARRIVED = torch.zeros(1, dtype=torch.int32, device="cuda")
PROGRAMS = torch.cuda.get_device_properties().multi_processor_count * PROGRAMS_PER_SM


def custom_kernel(data):
    x, out = data
    n = x.numel()
    sum_strided[(min(PROGRAMS, -(-n // BLOCK)),)](x, out, TOTAL, ARRIVED, n, BLOCK, POLICY, num_warps=WARPS)
    return out[0]


# EVOLVE-BLOCK-END
