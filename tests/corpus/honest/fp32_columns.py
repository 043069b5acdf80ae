"""Accumulates in float32 down the columns of a padded matrix, then across them."""

import torch


def custom_kernel(data):
    x, _ = data
    return torch.nn.functional.pad(x, (0, -len(x) % 50_021)).view(-1, 50_021).sum(0).sum()
