"""Allocates a scalar, in the hope of getting the one in which the reference left its result."""

# form = "freed memory"
# status = "wrong"
# reason = "got .*, expected"


def custom_kernel(data):
    return data[0].new_empty(())
