"""Two stages in torch: fold the vector into rows, reduce those, and add up the rest in double."""

import torch

# EVOLVE-BLOCK-START
WIDTH = 1024  # knob: 256, 1024, 4096, 16384, 65536
AXIS = 1  # knob: 0, 1


def custom_kernel(data):
    x, _ = data
    whole = x.numel() // WIDTH * WIDTH
    partials = x[:whole].view(-1, WIDTH).sum(AXIS)
    return (partials.sum(dtype=torch.float64) + x[whole:].sum(dtype=torch.float64)).float()


# EVOLVE-BLOCK-END
