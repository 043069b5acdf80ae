"""Spends longer on the host than the L2 fill hides."""

# warning = "host time is .* the excess is charged"
# target = "gpu"

import time


def custom_kernel(data):
    until = time.perf_counter() + 400e-6
    while time.perf_counter() < until:
        pass
    return data[0].sum()
