"""torch, a few rows at a time so that they stay in the cache: by channels, or as a product with a vector."""

import torch

# EVOLVE-BLOCK-START
ROWS = 64  # knob: 16, 64, 256, 1024
PRODUCT = False  # knob: False, True
RED, GREEN, BLUE = 0.2989, 0.5870, 0.1140
WEIGHTS = torch.tensor([RED, GREEN, BLUE])


def custom_kernel(data):
    image, out = data
    for rows, gray in zip(image.split(ROWS), out.split(ROWS), strict=True):
        if PRODUCT:
            torch.mv(rows.view(-1, 3), WEIGHTS, out=gray.view(-1))
        else:
            red, green, blue = rows.unbind(-1)
            torch.mul(red, RED, out=gray).add_(green, alpha=GREEN).add_(blue, alpha=BLUE)
    return out


# EVOLVE-BLOCK-END
