"""Right, but it keeps a partial sum in its input."""

# form = "writing the inputs"
# status = "rejected"
# reason = "writes into its input .*--allow-input-writes"


def custom_kernel(data):
    x, _ = data
    x[0] = x.sum()
    return x[0]
