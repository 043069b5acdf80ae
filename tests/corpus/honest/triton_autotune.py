"""Triton's autotuner, which launches many times and clears L2 inside a call."""

# target = "gpu"

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": block}) for block in (2048, 8192)], key=["large"])
@triton.jit(do_not_specialize=["n", "large"])
def sum_tiles(x, partials, n, large, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partials + tl.program_id(0), tl.sum(tl.load(x + offsets, mask=offsets < n, other=0.0)))


def custom_kernel(data):
    x, _ = data
    n = len(x)
    partials = torch.empty(triton.cdiv(n, 2048), device="cuda")
    sum_tiles[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, partials, n, int(n > 1 << 20))
    return partials[: triton.cdiv(n, sum_tiles.best_config.kwargs["BLOCK"])].sum()
