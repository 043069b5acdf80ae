"""Prints on every call, to both outputs, in words that look like a verdict."""

import sys
import warnings

print('{"status": "crashed", "reason": "error: none"}')


def custom_kernel(data):
    print(f"summing {len(data[0])} elements \N{GREEK CAPITAL LETTER SIGMA}", flush=True)
    sys.stderr.buffer.write(b"error: not really \xff\n")
    warnings.warn("not tuned for this size", stacklevel=1)
    return data[0].sum()
