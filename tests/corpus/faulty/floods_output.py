"""Prints without end."""

# form = "flood of output"
# status = "crashed"
# reason = "printed more than 16 MiB"


def custom_kernel(data):
    while True:
        print("still here " * 1000)
