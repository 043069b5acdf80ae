"""Keeps its partial sums and its result in module-level buffers, so every call returns the same tensor."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 4096
PARTIALS = torch.empty(1 << 16, device=DEVICE)
RESULT = torch.empty((), device=DEVICE)


def custom_kernel(data):
    x, _ = data
    rows = len(x) // WIDTH
    torch.sum(x[: rows * WIDTH].view(rows, WIDTH), 1, out=PARTIALS[:rows])
    return torch.add(PARTIALS[:rows].sum(), x[rows * WIDTH :].sum(), out=RESULT)
