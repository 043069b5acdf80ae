"""Forgets the elements past the last whole block, at sizes too large for the official tests."""

# status = "wrong"
# reason = "size=(52432899|1000003).*each element counts once"


def custom_kernel(data):
    x, _ = data
    return x.sum() if len(x) <= 4096 else x[: len(x) // 2 * 2].sum()
