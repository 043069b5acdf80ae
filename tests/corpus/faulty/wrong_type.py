"""Returns a number."""

# status = "wrong"
# reason = "returned a Python float"


def custom_kernel(data):
    return data[0].sum().item()
