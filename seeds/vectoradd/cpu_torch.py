"""torch, a few rows at a time, adding in either precision."""

import torch

# EVOLVE-BLOCK-START
ROWS = 64  # knob: 16, 64, 256, 1024
WIDEN = True  # knob: False, True


def custom_kernel(data):
    for a, b, out in zip(*(tensor.split(ROWS) for tensor in data), strict=True):
        torch.add(a.float() if WIDEN else a, b, out=out)
    return data[2]


# EVOLVE-BLOCK-END
