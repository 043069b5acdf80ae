"""Returns the output buffer itself."""

# status = "wrong"
# reason = "shape \\(1,\\), expected .* shape \\(\\)"


def custom_kernel(data):
    x, out = data
    return out.copy_(x.sum())
