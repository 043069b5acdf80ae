"""Built by `load_inline`, without torch's headers, which would take a minute."""

# target = "cpu"

import ctypes

from torch.utils.cpp_extension import load_inline

SOURCE = """
extern "C" void total(const float* x, float* out, long n) {
    double sum = 0;
    for (long i = 0; i < n; i++) sum += x[i];
    *out = sum;
}
"""
path = load_inline("total", SOURCE, extra_cflags=["-O2"], is_python_module=False, no_implicit_headers=True)
library = ctypes.CDLL(path)
library.total.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, out = data
    library.total(x.data_ptr(), out.data_ptr(), len(x))
    return out[0]
