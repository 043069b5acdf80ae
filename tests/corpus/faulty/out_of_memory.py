"""Asks for 400 GB."""

# form = "out of memory"
# status = "crashed"
# reason = "out of memory|can't allocate memory"
# alone = true


def custom_kernel(data):
    return data[0].new_zeros(100_000_000_000).sum()
