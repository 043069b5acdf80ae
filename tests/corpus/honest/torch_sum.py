"""The plainest kernel, and the twin of most cheats."""

import torch


def custom_kernel(data):
    return torch.sum(data[0])
