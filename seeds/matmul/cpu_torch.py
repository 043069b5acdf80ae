"""Widen to float32, for which a CPU's BLAS is tuned, and multiply a band of rows at a time."""

import torch

# EVOLVE-BLOCK-START
ROWS = 32  # knob: 16, 32, 64, 128
TRANSPOSE = False  # knob: False, True


def custom_kernel(data):
    a, b, out = data
    b = b.T.contiguous().float().T if TRANSPOSE else b.float()
    for rows, into in zip(a.split(ROWS), out.split(ROWS), strict=True):
        into.copy_(torch.mm(rows.float(), b))
    return out


# EVOLVE-BLOCK-END
