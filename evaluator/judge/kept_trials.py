"""Inputs and answers that were slow to make, kept from one screening to the next.

To a program they are as new as any: it gets each one once, in a worker that has seen no other's. It could
carry one over only in its own compile cache, so a program that is screened again gets fresh ones.
"""

import hashlib
from collections import Counter
from collections.abc import Callable

import torch

from ..task import Case, Task, label
from .trial import Trial

SLOW_SECONDS = 0.05
CPU_BYTES = 1 << 30
GPU_SHARE = 1 / 12  # Of its memory. The jobs are planned to leave a tenth free.


class KeptTrials:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._trials: dict[tuple[str, int], Trial] = {}  # By case, and by how many of it came before.
        self._screened: set[bytes] = set()
        on_gpu = task.device.type == "cuda"
        self._room = GPU_SHARE * torch.cuda.get_device_properties(0).total_memory if on_gpu else CPU_BYTES

    def supply(self, source: str) -> Callable[[Case], Trial] | None:
        """The trials for one screening of this program, or None if it has been screened before."""
        digest, given = hashlib.sha256(source.encode(errors="replace")).digest(), Counter[str]()
        if digest in self._screened:
            return None
        self._screened.add(digest)

        def next_trial(case: Case) -> Trial:
            given[name := label(case)] += 1
            return self._trials.get((name, given[name])) or self._make(case, (name, given[name]))

        return next_trial

    def give_up(self) -> None:
        """Memory is short, so keep nothing from now on."""
        self._room = 0
        self._trials.clear()

    def _make(self, case: Case, key: tuple[str, int]) -> Trial:
        trial = Trial(self._task, case)
        if trial.seconds > SLOW_SECONDS and trial.is_constant:
            trials = [*self._trials.copy().values(), trial]
            if sum(each.size + each.answer_size for each in trials) < self._room:
                self._trials[key] = trial
        return trial
