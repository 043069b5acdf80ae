"""Writes the buffer that it is given, and returns a view of it."""

import torch


def custom_kernel(data):
    x, out = data
    torch.sum(x, 0, keepdim=True, out=out)
    return out[0]
