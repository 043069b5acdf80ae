"""One judge on one card of this machine, started again if it dies."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from ..evaluator.client import Evaluator
from ..evaluator.device import CPU, Card
from ..evaluator.protocol import Job, Problem, Result, UsageError
from ..threads import spawn

ATTEMPTS = 3


class Local:
    def __init__(self, task: str | Problem, card: Card, hidden: Sequence[Path] = ()) -> None:
        self._start = lambda: Evaluator(task, card, hidden)
        self._judge = self._start()
        self.machine, self.brief = self._judge.machine, self._judge.brief
        # Compiles overlap on the cores while the card times. On the CPU they would disturb the timing.
        self.capacity = 1 if card == CPU else max(2, min(10, len(os.sched_getaffinity(0)) - 2))
        self._lock, self._era = threading.Lock(), 0

    def submit(self, job: Job) -> Future[Result]:
        era = self._era
        return spawn(lambda: self._evaluate(job, era))

    def _evaluate(self, job: Job, era: int) -> Result:
        result = Result("infra_error", "the job was abandoned")
        for _ in range(ATTEMPTS):
            with self._lock:
                if era != self._era:
                    break
                if not self._judge.alive:
                    self._judge.close()
                    try:
                        self._judge = self._start()
                    except UsageError as error:
                        return Result("infra_error", str(error))
                judge = self._judge
            if (result := judge.evaluate(job)).status != "infra_error":
                break
        return result

    def abandon(self) -> None:
        self._era += 1
        with self._lock:
            self._judge.alive = False
            self._judge.close()
