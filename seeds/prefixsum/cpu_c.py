"""A C loop that scans short runs on their own, so that only one addition a run waits. Needs `cc`."""

import ctypes
import subprocess
import tempfile

# EVOLVE-BLOCK-START
RUN = 4  # knob: 1, 2, 4, 8, 16, 32
PREFETCH = 0  # knob: 0, 256, 1024

SOURCE = r"""
void scan(const float* restrict x, float* restrict out, long n) {
    double total = 0;
    long i = 0;
    for (; i + RUN <= n; i += RUN) {
        if (PREFETCH) __builtin_prefetch(x + i + PREFETCH);
        float before = total, sum = 0;
        for (int j = 0; j < RUN; j++) out[i + j] = before + (sum += x[i + j]);
        total += sum;
    }
    for (; i < n; i++) out[i] = total += x[i];
}
"""

with tempfile.TemporaryDirectory() as folder:
    defines = [f"-DRUN={RUN}", f"-DPREFETCH={PREFETCH}"]
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *defines, "-xc", "-", "-o", f"{folder}/a.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/a.so")
library.scan.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, out = data
    library.scan(x.data_ptr(), out.data_ptr(), x.numel())
    return out


# EVOLVE-BLOCK-END
