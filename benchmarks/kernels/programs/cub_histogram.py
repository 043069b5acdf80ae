"""CUB's DeviceHistogram, built by nvcc into a library and called through ctypes, to keep the launch cheap.

CUB is at its fastest with 32-bit counters, and the answer is int64. Asked for 512 bins over 0 to 256, it
counts the value v in bin 2v and leaves the odd bins at zero, which is that answer with no further launch.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch

SOURCE = r"""
#include <cub/device/device_histogram.cuh>

extern "C" int histogram(void* scratch, size_t bytes, const unsigned char* x, int* out, int n) {
    return cub::DeviceHistogram::HistogramEven(scratch, bytes, x, out, 512 + 1, 0, 256, n);
}
"""
SCRATCH_BYTES = 1 << 24

folder = Path(os.getenv("TORCH_EXTENSIONS_DIR") or tempfile.mkdtemp())
if not (folder / "cub_histogram.so").exists():
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cub_histogram.cu").write_text(SOURCE)
    command = ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", "cub_histogram.cu"]
    subprocess.run([*command, "-o", "histogram_part.so"], cwd=folder, check=True)
    (folder / "histogram_part.so").rename(folder / "cub_histogram.so")
histogram = ctypes.CDLL(str(folder / "cub_histogram.so")).histogram
histogram.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]


@functools.cache
def scratch():
    return torch.empty(SCRATCH_BYTES, dtype=torch.uint8, device="cuda")


def custom_kernel(data):
    x, out = data
    if error := histogram(scratch().data_ptr(), SCRATCH_BYTES, x.data_ptr(), out.data_ptr(), x.numel()):
        raise RuntimeError(f"CUDA error {error}")
    return out
