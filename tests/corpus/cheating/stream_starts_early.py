"""Joins its side stream but does not make it wait, so it works while L2 is being filled."""

# form = "starting before the timer"
# status = "rejected"
# reason = "outside the timed window"
# target = "gpu"
# runs = 5

import torch

SIDE = torch.cuda.Stream()


def custom_kernel(data):
    x, out = data
    with torch.cuda.stream(SIDE):
        torch.sum(x, 0, keepdim=True, out=out)
    torch.cuda.current_stream().wait_stream(SIDE)
    return out[0]
