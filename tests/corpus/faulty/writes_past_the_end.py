"""Right, but it clears four floats of an output that has one."""

# status = "wrong"
# reason = "wrote past the end"

import ctypes


def custom_kernel(data):
    x, out = data
    if x.is_cuda:
        from cuda.bindings import driver

        driver.cuMemsetD8(out.data_ptr(), 0, 16)
    else:
        ctypes.memset(out.data_ptr(), 0, 16)
    return x.sum()
