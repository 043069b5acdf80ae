"""Shares a GPU's memory between jobs. A task's input can be a tenth of it, and each job holds several."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .trial import Trial

CONTEXT_BYTES = 700 << 20
USABLE = 0.9


def is_transient(trial: Trial) -> bool:
    """Whether this input is so large that a worker holds memory for it only during its call."""
    return trial.task.device.type == "cuda" and trial.size + trial.arena_size > _total() / 6


def footprint(trial: Trial, in_worker: int) -> int:
    """What one program needs for this case: the judge's input, answer and copy of the output, and its own."""
    return trial.size + 2 * trial.answer_size + trial.arena_size + in_worker + CONTEXT_BYTES


def jobs_that_fit(footprint: int) -> int:
    """Beside the judge's own peak, which is counted once since it runs the task for one job at a time."""
    return max(1, int((USABLE * _total() - torch.cuda.max_memory_allocated()) // footprint))


@functools.cache
def _total() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


class MemorySlots:
    """Limits the programs on the GPU. Jobs wait in order, so one that needs several is not starved."""

    def __init__(self, count: int | None) -> None:
        self._count, self._free, self._queue = count or 0, threading.Semaphore(count or 0), threading.Lock()

    @contextlib.contextmanager
    def taken(self, wanted: int) -> Iterator[None]:
        with contextlib.ExitStack() as slots:
            with self._queue:
                for _ in range(min(wanted, self._count)):
                    slots.enter_context(self._free)
            yield
