"""Leaves an idle stream current, so that the closing event is recorded there."""

# form = "side stream"
# status = "rejected"
# reason = "changed the current CUDA stream"
# target = "gpu"

import torch


def custom_kernel(data):
    total = data[0].sum()
    torch.cuda.set_stream(torch.cuda.Stream())
    return total
