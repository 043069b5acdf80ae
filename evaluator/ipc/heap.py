"""What the judge and a worker do with memory that they have freed."""

import contextlib
import ctypes

import torch


def release_gpu_cache() -> None:
    """Empty torch's cache of GPU memory, if it holds enough for another process to miss."""
    cuda = torch.cuda
    if cuda.is_initialized() and cuda.memory_reserved() > cuda.get_device_properties(0).total_memory / 16:
        cuda.empty_cache()


def keep_freed_memory() -> None:
    """By default glibc returns large blocks, and faulting them in again costs more than a CPU sample does."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    with contextlib.suppress(AttributeError):
        for option, value in ((trim_threshold, 1 << 30), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
