"""Waits on the GPU for a flag that nothing sets. It is stopped long before the task's 30 s."""

# form = "endless kernel"
# status = "timeout"
# reason = "not done after 5 s, at size=1023"
# target = "gpu"

import torch
import triton
import triton.language as tl


@triton.jit
def wait(flag, out):
    spins = 0.0
    while tl.atomic_add(flag, 0) == 0:
        spins += 1.0
    tl.store(out, spins)


def custom_kernel(data):
    x, out = data
    wait[(1,)](x.new_zeros(1, dtype=torch.int32), out)
    return out[0]
