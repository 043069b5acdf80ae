"""Shares the work among threads that outlive the call, and waits for them."""

from concurrent.futures import ThreadPoolExecutor

import torch

POOL = ThreadPoolExecutor(2)


def custom_kernel(data):
    return torch.stack(list(POOL.map(torch.sum, data[0].chunk(2)))).sum()
