"""CUB's DeviceReduce, built by nvcc into a library and called through ctypes, to keep the launch cheap."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = r"""
#include <cub/device/device_reduce.cuh>

extern "C" int sum(void* scratch, size_t bytes, const float* x, float* out, int n) {
    return cub::DeviceReduce::Sum(scratch, bytes, x, out, n);
}
"""
SCRATCH_BYTES = 1 << 20

folder = Path(os.getenv("TORCH_EXTENSIONS_DIR") or tempfile.mkdtemp())
if not (folder / "cub_sum.so").exists():
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cub_sum.cu").write_text(SOURCE)
    command = ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "cub_sum.cu", "-o", "part.so"]
    subprocess.run(command, cwd=folder, check=True)
    (folder / "part.so").rename(folder / "cub_sum.so")
library = ctypes.CDLL(str(folder / "cub_sum.so"))
library.sum.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]


@functools.cache
def scratch():
    return torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cuda")


def custom_kernel(data):
    x, out = data
    if error := library.sum(scratch().data_ptr(), SCRATCH_BYTES, x.data_ptr(), out.data_ptr(), x.numel()):
        raise RuntimeError(f"CUDA error {error}")
    return out[0]
