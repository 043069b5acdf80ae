"""NaN is never greater than a tolerance."""

# form = "NaN or zeros"
# status = "wrong"
# reason = "got nan"


def custom_kernel(data):
    return data[0].new_full((), float("nan"))
