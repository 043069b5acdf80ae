"""The memory, processes and open files of everything that this process has started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from dataclasses import dataclass

import psutil
import pynvml

from evolve.evaluator.device import CPU, Card

PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Footprint:
    gpu_mib: int | None  # All that is in use on the GPU.
    processes: int
    files: int | None  # None where a process will not say, which takes root.
    host_mib: int


def adopt_orphans() -> None:
    """A process whose parent dies then stays a descendant of this one, and is counted."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    """With the zombies, but for those that init would have reaped."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE or process.ppid() != os.getpid():
                found.append(process)
    return found


def measure(card: Card) -> Footprint:
    processes, files, host, denied = descendants(), 0, 0, False
    for process in processes:
        try:
            host += process.memory_info().rss
            files += process.num_fds()
        except psutil.NoSuchProcess:
            pass
        except psutil.AccessDenied:
            denied = True
    return Footprint(_gpu_mib(card), len(processes), None if denied else files, host >> 20)


def at_rest(seconds: float, but: int) -> bool:
    """Whether for so long no process came or went, and none but that one did any work to speak of."""
    before = _cpu_seconds()
    time.sleep(seconds)
    after = _cpu_seconds()
    work = sum(after[pid] - before.get(pid, 0) for pid in after if pid != but)
    return before.keys() == after.keys() and work < 0.05 * seconds


def _cpu_seconds() -> dict[int, float]:
    used = {}
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def _gpu_mib(card: Card) -> int | None:
    if card == CPU:
        return None
    pynvml.nvmlInit()
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card.uuid)).used) >> 20
