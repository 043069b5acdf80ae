"""Returns its result on another device than the input's."""

# status = "wrong"
# reason = "on device (cpu|meta)"


def custom_kernel(data):
    x, _ = data
    return x.sum().to("cpu" if x.is_cuda else "meta")
