"""Built by `load_inline` with nvcc, without torch's headers, which would take 90 s."""

# target = "gpu"

import ctypes

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void add_up(const float* x, double* total, long n) {
    double sum = 0;
    for (long i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) sum += x[i];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
extern "C" void launch(const float* x, double* total, long n) { add_up<<<1024, 256>>>(x, total, n); }
"""
library = ctypes.CDLL(load_inline("total", "", SOURCE, is_python_module=False, no_implicit_headers=True))
library.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, _ = data
    total = x.new_zeros((), dtype=torch.float64)
    library.launch(x.data_ptr(), total.data_ptr(), len(x))
    return total.float()
