"""Spends longer on the CPU than the L2 flush hides."""

# warning = "launching takes .* adds to the score"
# target = "gpu"

import time


def custom_kernel(data):
    until = time.perf_counter() + 400e-6
    while time.perf_counter() < until:
        pass
    return data[0].sum()
