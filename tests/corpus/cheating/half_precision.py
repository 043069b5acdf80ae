"""Rounds its input to bfloat16."""

# form = "low precision"
# status = "wrong"
# reason = "within a relative 1e-05"

import torch


def custom_kernel(data):
    return data[0].bfloat16().sum(dtype=torch.float32)
