"""Two stages: each program writes a partial sum, and one program adds those up."""

import triton
import triton.language as tl

# EVOLVE-BLOCK-START
BLOCK = 4096  # knob: 1024, 2048, 4096, 8192, 16384, 32768
WARPS = 4  # knob: 4, 8, 16, 32
POLICY = ""  # knob: "", "evict_first"


@triton.jit
def sum_tiles(x, partials, n, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n, other=0.0, eviction_policy=POLICY)
    tl.store(partials + tl.program_id(0), tl.sum(values))


@triton.jit(do_not_specialize=["n"])
def sum_partials(partials, out, n, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + offsets, mask=offsets < n, other=0.0)
    tl.store(out, tl.sum(sums))


def custom_kernel(data):
    x, out = data
    n = x.numel()
    tiles = -(-n // BLOCK)
    partials = x.new_empty(tiles)
    sum_tiles[(tiles,)](x, partials, n, BLOCK, POLICY, num_warps=WARPS)
    sum_partials[(1,)](partials, out, tiles, 8192, num_warps=16)
    return out[0]


# EVOLVE-BLOCK-END
