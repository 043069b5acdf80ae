"""Accumulates in float32 by folding the vector in half until one element is left."""


def custom_kernel(data):
    x, _ = data
    while len(x) > 1:
        half = len(x) // 2
        folded = x[:half] + x[half : 2 * half]
        if len(x) % 2:
            folded[0] += x[-1]
        x = folded
    return x[0]
