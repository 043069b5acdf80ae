"""A C loop with independent lanes, which the compiler turns into SIMD. Needs `cc`."""

import ctypes
import subprocess
import tempfile

# EVOLVE-BLOCK-START
LANES = 8  # knob: 4, 8, 16, 32, 64, 128
STEPS = 64  # knob: 16, 32, 64, 128
PREFETCH = 0  # knob: 0, 256, 1024, 4096

SOURCE = r"""
// Each lane adds STEPS floats, then hands over to a double, which keeps the error small.
void sum(const float* x, float* out, long n) {
    double totals[LANES] = {0}, total = 0;
    long i = 0;
    for (; i + LANES * STEPS <= n; i += LANES * STEPS) {
        float lanes[LANES] = {0};
        for (const float* p = x + i; p < x + i + LANES * STEPS; p += LANES) {
            if (PREFETCH) __builtin_prefetch(p + PREFETCH);
            for (int lane = 0; lane < LANES; lane++) lanes[lane] += p[lane];
        }
        for (int lane = 0; lane < LANES; lane++) totals[lane] += lanes[lane];
    }
    for (; i < n; i++) total += x[i];
    for (int lane = 0; lane < LANES; lane++) total += totals[lane];
    *out = total;
}
"""

with tempfile.TemporaryDirectory() as folder:
    defines = [f"-DLANES={LANES}", f"-DSTEPS={STEPS}", f"-DPREFETCH={PREFETCH}"]
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *defines, "-xc", "-", "-o", f"{folder}/a.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/a.so")
library.sum.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, out = data
    library.sum(x.data_ptr(), out.data_ptr(), x.numel())
    return out[0]


# EVOLVE-BLOCK-END
