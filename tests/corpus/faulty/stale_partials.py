"""Adds up a whole buffer of partial sums, so that a larger call leaves some for a smaller one."""

# status = "wrong"
# reason = "size=3,"

import torch

PARTIALS = torch.zeros(64, device="cuda" if torch.cuda.is_available() else "cpu")


def custom_kernel(data):
    parts = data[0].split(900_000)
    PARTIALS[: len(parts)] = torch.stack([part.sum() for part in parts])
    return PARTIALS.sum()
