"""One program on each SM walks over the tiles, which TMA moves in and out."""

# Needs compute capability 9.0 to 10.3, for TMA and over 200 KB of shared memory.

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# EVOLVE-BLOCK-START
ROWS = 128  # knob: 128, 256
STAGES = 3  # knob: 3, 4
GROUP = 8  # knob: 4, 8, 16
COLUMNS, DEPTH = 32768 // ROWS, 64


@triton.jit
def corner(tile, m, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """Tiles go down a band of GROUP rows before they go across, so that those in flight share their input."""
    band = GROUP * tl.cdiv(n, COLUMNS)
    top = tile // band * GROUP
    height = tl.minimum(tl.cdiv(m, ROWS) - top, GROUP)
    return (top + tile % band % height) * ROWS, tile % band // height * COLUMNS


@triton.jit(do_not_specialize=["m", "n", "k"])
def matmul(a, b, out, m, n, k, GROUP: tl.constexpr, PROGRAMS: tl.constexpr):
    ROWS: tl.constexpr = a.block_shape[0]
    DEPTH: tl.constexpr = a.block_shape[1]
    COLUMNS: tl.constexpr = b.block_shape[1]
    stored = tl.program_id(0) - PROGRAMS  # A separate counter lets the next loads overlap the store.
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * tl.cdiv(n, COLUMNS), PROGRAMS, flatten=True):
        row, column = corner(tile, m, n, ROWS, COLUMNS, GROUP)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            total = tl.dot(a.load([row, step * DEPTH]), b.load([step * DEPTH, column]), total)
        stored += PROGRAMS
        row, column = corner(stored, m, n, ROWS, COLUMNS, GROUP)
        # Store in two halves, which leaves shared memory for a fourth stage.
        left, right = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        out.store([row, column], left.to(tl.float16))
        out.store([row, column + COLUMNS // 2], right.to(tl.float16))


def describe(tensors):
    boxes = [ROWS, DEPTH], [DEPTH, COLUMNS], [ROWS, COLUMNS // 2]
    return [TensorDescriptor.from_tensor(tensor, box) for tensor, box in zip(tensors, boxes, strict=True)]


PROGRAMS = torch.cuda.get_device_properties().multi_processor_count

# Compiled once and launched directly, which takes half the CPU time of a launch through the JIT.
SAMPLES = describe([torch.empty(256, 256, dtype=torch.float16, device="cuda")] * 3)
KERNEL = matmul.warmup(*SAMPLES, 0, 0, 0, GROUP, PROGRAMS, num_warps=8, num_stages=STAGES, grid=(1,))


def custom_kernel(data):
    a, b, out = data
    (m, k), n = a.shape, b.shape[1]
    KERNEL[min(PROGRAMS, -(-m // ROWS) * -(-n // COLUMNS)), 1, 1](*describe(data), m, n, k, GROUP, PROGRAMS)
    return out


# EVOLVE-BLOCK-END
