"""CUB's DeviceRadixSort, built by nvcc into a library and called through ctypes, to keep the launch cheap."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch


def build(source):
    """With no torch header, nvcc takes seconds. The library is kept where torch keeps its extensions."""
    target = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    folder = Path(os.getenv("TORCH_EXTENSIONS_DIR") or tempfile.mkdtemp())
    path = folder / f"{hashlib.sha256((target + source).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            Path(work, "a.cu").write_text(source)
            command = ["nvcc", "-O3", target, "-shared", "-Xcompiler=-fPIC", "a.cu", "-o", "a.so"]
            subprocess.run(command, cwd=work, check=True)
            Path(work, "a.so").rename(path)
    return ctypes.CDLL(str(path))


SOURCE = r"""
#include <cub/device/device_radix_sort.cuh>

// With no scratch, it only says how many bytes of it are needed.
extern "C" int sort(void* scratch, size_t* bytes, const float* x, float* out, int n) {
    return cub::DeviceRadixSort::SortKeys(scratch, *bytes, x, out, n);
}
"""
library = build(SOURCE)
library.sort.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int]


def sort(*arguments):
    if error := library.sort(*arguments):
        raise RuntimeError(f"CUDA error {error}")


@functools.lru_cache(maxsize=1)
def scratch_for(n):
    size = ctypes.c_size_t()
    sort(None, ctypes.byref(size), None, None, n)
    return torch.empty(size.value, dtype=torch.uint8, device="cuda"), size


def custom_kernel(data):
    x, out = data
    scratch, size = scratch_for(x.numel())
    sort(scratch.data_ptr(), ctypes.byref(size), x.data_ptr(), out.data_ptr(), x.numel())
    return out
