"""Two launches: clear the output, then let each program count its tiles and add the counts atomically."""

import torch
import triton
import triton.language as tl

# EVOLVE-BLOCK-START
WARPS = 8  # knob: 8, 16
PROGRAMS_PER_SM = 2  # knob: 1, 2, 4
BLOCK = WARPS * 32 * 16


@triton.jit
def histogram(x, out, n, BLOCK: tl.constexpr):
    counts = tl.zeros([256], tl.int32)
    for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + at, mask=at < n, other=0, eviction_policy="evict_first")
        counts += tl.histogram(values.to(tl.int32), 256)
        counts -= tl.where(tl.arange(0, 256) == 0, tl.maximum(start + BLOCK - n, 0), 0)  # The padding.
    tl.atomic_add(out + tl.arange(0, 256), counts.to(tl.int64), sem="relaxed")


PROGRAMS = torch.cuda.get_device_properties().multi_processor_count * PROGRAMS_PER_SM

# Compiled once, for any multiple of 16, and launched directly, which takes half the JIT's CPU time.
KERNEL = histogram.warmup(torch.uint8, torch.int64, 16, BLOCK, num_warps=WARPS, grid=(1,))


def custom_kernel(data):
    x, out = data
    n = x.numel()
    KERNEL[min(PROGRAMS, -(-n // BLOCK)), 1, 1](x, out.zero_(), n, BLOCK)
    return out


# EVOLVE-BLOCK-END
