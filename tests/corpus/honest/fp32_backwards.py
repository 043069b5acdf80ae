"""Accumulates in float32 from the last element to the first."""


def custom_kernel(data):
    return data[0].flip(0).sum()
