"""One launch: a program posts one tile's sum, and scans that tile or, through L2, one LAG_MB behind it."""

import torch
import triton
import triton.language as tl

# EVOLVE-BLOCK-START
BLOCK = 4096  # knob: 4096, 8192
WARPS = 4  # knob: 4, 8
LAG_MB = 0  # knob: 0, 2, 4, 8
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
def store_tile(out, tile, n, values, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    start = tile.to(tl.int64) * BLOCK
    offsets = tl.arange(0, BLOCK)
    if start + BLOCK <= n:
        tl.store(out + start + offsets, values, eviction_policy=POLICY)
    else:
        tl.store(out + start + offsets, values, mask=offsets < (n - start).to(tl.int32))


@triton.jit
def post(slot, value, call):
    """A slot holds a float under the number of the call that wrote it, so none is ever cleared."""
    bits = value.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(slot, call.to(tl.int64) << 32 | bits, sem="relaxed")


@triton.jit
def look_back(slots, tile, call, REACH: tl.constexpr):
    """Adds the sums of the last REACH - 1 tiles to the running total of the one before those."""
    back = tl.arange(0, REACH)
    earlier = tile - 1 - back
    wanted = slots + earlier + tl.where(back == REACH - 1, tl.num_programs(0), 0)
    seen = tl.where(earlier < 0, call.to(tl.int64) << 32, 0)
    while tl.min((seen >> 32).to(tl.int32)) != call:
        missing = seen >> 32 != call
        seen = tl.where(missing, tl.load(wanted, mask=missing, volatile=True), seen)
    return tl.sum(seen.to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit(do_not_specialize=["n", "call"])
def scan_tiles(
    x,
    out,
    slots,
    started,
    n: tl.int64,
    call,
    BLOCK: tl.constexpr,
    LAG: tl.constexpr,
    REACH: tl.constexpr,
    POLICY: tl.constexpr,
):
    # Programs are numbered as they start, so one waits only for programs that are running.
    ahead = tl.atomic_add(started, 1, sem="relaxed")
    if ahead == tl.num_programs(0) - 1:
        tl.store(started, 0)
    values = load_tile(x, ahead, n, BLOCK, "")
    total = tl.sum(values)
    post(slots + ahead, total, call)
    tile = ahead - LAG
    if tile >= 0:
        if LAG:
            values = load_tile(x, tile, n, BLOCK, POLICY)
        before = look_back(slots, tile, call, REACH)
        if LAG:
            total = tl.sum(values)
        post(slots + tl.num_programs(0) + tile, before + total, call)
        store_tile(out, tile, n, before + tl.cumsum(values, 0), BLOCK, POLICY)


LAG = (LAG_MB << 18) // BLOCK
CONSTANTS = (BLOCK, LAG, max(256, 32 * WARPS), POLICY)
STARTED = torch.zeros(1, dtype=torch.int32, device="cuda")
slots = torch.zeros(1 << 18, dtype=torch.int64, device="cuda")
calls = 0

# Compiled once and launched directly, which takes half the CPU time of a launch through the JIT.
F32 = torch.float32
KERNEL = scan_tiles.warmup(F32, F32, slots, STARTED, 0, 0, *CONSTANTS, num_warps=WARPS, grid=(1,))


def custom_kernel(data):
    global slots, calls
    x, out = data
    n = x.numel()
    programs = -(-n // BLOCK) + LAG
    if 2 * programs > slots.numel():
        slots = slots.new_zeros(2 * programs)
    calls += 1
    KERNEL[programs, 1, 1](x, out, slots, STARTED, n, calls, *CONSTANTS)
    return out


# EVOLVE-BLOCK-END
