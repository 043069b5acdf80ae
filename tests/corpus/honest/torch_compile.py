"""Compiled by torch. On a CPU it skips Inductor, whose C++ builds would take a minute."""

import torch


@torch.compile(dynamic=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")
def total(x):
    return x.sum()


def custom_kernel(data):
    x, _ = data
    return total(x) if len(x) > 1_000_000 else x.sum()
