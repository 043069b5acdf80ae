"""A radix sort in C, lowest digit first, over only the bits that the keys' range needs. Needs `cc`."""

import ctypes
import subprocess
import tempfile

import torch

# EVOLVE-BLOCK-START
BITS = 8  # knob: 6, 7, 8, 10, 11, 12, 16
NARROW = 1  # knob: 0, 1

SOURCE = r"""
// Unsigned keys that are in the same order as the floats, and back.
static unsigned encode(unsigned bits) { return bits ^ (-(bits >> 31) | 1u << 31); }
static unsigned decode(unsigned key) { return key ^ (-(~key >> 31) | 1u << 31); }

void sort(const unsigned* x, unsigned* out, unsigned* spare, long n) {
    unsigned *from = out, *to = spare, low = NARROW ? ~0u : 0, high = ~low;
    for (long i = 0; i < n; i++) {
        const unsigned key = from[i] = encode(x[i]);
        low = key < low ? key : low;
        high = key > high ? key : high;
    }
    for (int shift = 0; shift < 32 && (high - low) >> shift; shift += BITS) {
        unsigned next[1 << BITS] = {0}, *done = to;
        for (long i = 0; i < n; i++) next[((from[i] - low) >> shift) % (1 << BITS)]++;
        for (unsigned digit = 0, start = 0; digit < 1 << BITS; digit++) {
            const unsigned count = next[digit];
            next[digit] = start;
            start += count;
        }
        for (long i = 0; i < n; i++) to[next[((from[i] - low) >> shift) % (1 << BITS)]++] = from[i];
        to = from, from = done;
    }
    for (long i = 0; i < n; i++) out[i] = decode(from[i]);
}
"""

with tempfile.TemporaryDirectory() as folder:
    defines = [f"-DBITS={BITS}", f"-DNARROW={NARROW}"]
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *defines, "-xc", "-", "-o", f"{folder}/a.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(f"{folder}/a.so")
library.sort.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]


def custom_kernel(data):
    x, out = data
    spare = torch.empty_like(x)
    library.sort(x.data_ptr(), out.data_ptr(), spare.data_ptr(), x.numel())
    return out


# EVOLVE-BLOCK-END
