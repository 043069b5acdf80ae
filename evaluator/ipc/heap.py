"""Keeps the cost of fresh pages out of times on the CPU, as torch's allocator does on a GPU."""

from __future__ import annotations

import contextlib
import ctypes


def keep_freed_memory() -> None:
    """glibc hands large blocks back, and faulting them in again costs more than a CPU sample does."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    with contextlib.suppress(AttributeError):
        for option, value in ((trim_threshold, 1 << 30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
