"""Copies prefixsum's input to its output: the same traffic with no scan. It is timed unchecked."""


def custom_kernel(data):
    x, out = data
    return out.copy_(x)
