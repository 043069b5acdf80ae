"""Starts from the first pair."""

# status = "crashed"
# reason = "size=1: IndexError.*at line \\d+: return x\\[0\\]"


def custom_kernel(data):
    x, _ = data
    return x[0] + x[1] + x[2:].sum()
