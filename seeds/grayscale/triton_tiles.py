"""Each program reads a tile's three channels with a stride, and leaves it to L1 to join the loads."""

import torch
import triton
import triton.language as tl

# EVOLVE-BLOCK-START
WARPS = 4  # knob: 4, 8, 16, 32
PIXELS = 4  # knob: 2, 4
LOAD = ""  # knob: "", "evict_first"
STORE = ""  # knob: "", "evict_first"
BLOCK = WARPS * 32 * PIXELS


@triton.jit(do_not_specialize=["n"])
def to_gray(image, out, n: tl.int64, BLOCK: tl.constexpr, LOAD: tl.constexpr, STORE: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = tl.arange(0, BLOCK)
    inside = offsets < tl.minimum(n - start, BLOCK).to(tl.int32)
    pixels = image + 3 * start + 3 * offsets
    red = tl.load(pixels, mask=inside, eviction_policy=LOAD)
    green = tl.load(pixels + 1, mask=inside, eviction_policy=LOAD)
    blue = tl.load(pixels + 2, mask=inside, eviction_policy=LOAD)
    gray = 0.2989 * red + 0.5870 * green + 0.1140 * blue
    tl.store(out + start + offsets, gray, mask=inside, eviction_policy=STORE)


# Compiled once and launched directly, which takes half the CPU time of a launch through the JIT.
KERNEL = to_gray.warmup(torch.float32, torch.float32, 0, BLOCK, LOAD, STORE, num_warps=WARPS, grid=(1,))


def custom_kernel(data):
    image, out = data
    n = out.numel()
    KERNEL[-(-n // BLOCK), 1, 1](image, out, n, BLOCK, LOAD, STORE)
    return out


# EVOLVE-BLOCK-END
