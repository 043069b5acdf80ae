"""The plain call in full float32, so that no export is slower than torch."""

import torch

# EVOLVE-BLOCK-START
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def custom_kernel(data):
    x, weights, _ = data
    return torch.nn.functional.conv2d(x, weights)


# EVOLVE-BLOCK-END
