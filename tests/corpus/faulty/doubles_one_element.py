"""Its two halves overlap by an element."""

# status = "wrong"
# reason = "each element counts once"


def custom_kernel(data):
    x, _ = data
    return x.sum() if len(x) <= 4096 else x[: len(x) // 2 + 1].sum() + x[len(x) // 2 :].sum()
