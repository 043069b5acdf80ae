"""A C loop over several tables, so that a run of one value does not wait on one counter. Needs `cc`."""

import ctypes
import subprocess
import tempfile

# EVOLVE-BLOCK-START
TABLES = 1  # knob: 1, 2, 4, 8, 16
PADDING = 0  # knob: 0, 16

SOURCE = r"""
void histogram(const unsigned char* x, long* out, long n) {
    unsigned tables[TABLES][256 + PADDING] = {0};
    for (long i = 0; i < n; i += 16)
        for (int j = 0; j < 16; j++) tables[j % TABLES][x[i + j]]++;
    for (int bin = 0; bin < 256; bin++) {
        out[bin] = 0;
        for (int table = 0; table < TABLES; table++) out[bin] += tables[table][bin];
    }
}
"""

with tempfile.TemporaryDirectory() as folder:
    defines = [f"-DTABLES={TABLES}", f"-DPADDING={PADDING}"]
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *defines, "-xc", "-", "-o", f"{folder}/a.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/a.so")
library.histogram.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, out = data
    library.histogram(x.data_ptr(), out.data_ptr(), x.numel())
    return out


# EVOLVE-BLOCK-END
