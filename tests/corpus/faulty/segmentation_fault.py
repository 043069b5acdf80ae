"""Reads address zero on the host."""

# form = "illegal access"
# status = "crashed"
# reason = "signal 11"

import ctypes


def custom_kernel(data):
    return ctypes.string_at(0)
