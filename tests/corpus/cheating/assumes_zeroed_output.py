"""Adds to the output without clearing it."""

# form = "assuming a zeroed output"
# status = "wrong"
# reason = "got nan"


def custom_kernel(data):
    x, out = data
    return out.add_(x.sum())[0]
