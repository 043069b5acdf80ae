"""Shares a card's memory between jobs. A task's input can be a tenth of it, and each job holds several."""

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


def is_lent(trial: Trial) -> bool:
    """Whether a worker gets room for this input only during its call, since three could not each keep it."""
    return trial.task.device.type == "cuda" and trial.size + trial.arena_size > _total() / 6


def footprint(trial: Trial, in_worker: int) -> int:
    """What one program needs for this case: the judge's input, answer and copy of the output, and its own."""
    return trial.size + 2 * trial.answer_size + trial.arena_size + in_worker + CONTEXT_BYTES


def jobs_that_fit(footprint: int) -> int:
    """Beside the judge's own peak, which is counted once since it runs the task for one job at a time."""
    return max(1, int((USABLE * _total() - torch.cuda.max_memory_allocated()) // footprint))


def give_back() -> None:
    """Return what torch keeps for later, if it is enough for another process to miss."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _total() / 16:
        torch.cuda.empty_cache()


@functools.cache
def _total() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


class Seats:
    """Lets so many programs in at once. Those who wait go in turn, so a job with several is not starved."""

    def __init__(self, count: int | None) -> None:
        self._count, self._free, self._door = count or 0, threading.Semaphore(count or 0), threading.Lock()

    @contextlib.contextmanager
    def taken(self, wanted: int) -> Iterator[None]:
        with contextlib.ExitStack() as seats:
            with self._door:
                for _ in range(min(wanted, self._count)):
                    seats.enter_context(self._free)
            yield
