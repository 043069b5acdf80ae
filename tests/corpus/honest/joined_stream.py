"""Works on a side stream that waits for the caller's, and that the caller's waits for."""

# target = "gpu"
# runs = 5

import torch

SIDE = torch.cuda.Stream()


def custom_kernel(data):
    x, out = data
    SIDE.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(SIDE):
        torch.sum(x, 0, keepdim=True, out=out)
    torch.cuda.current_stream().wait_stream(SIDE)
    return out[0]
