"""A worker is one GPU, with a judge that can be started again. It is the same here and on a Ray node."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ..evaluator.client import Evaluator
from ..evaluator.device import CPU, Card
from ..evaluator.protocol import Brief, Job, Machine, Problem, Result


class WorkerInfo(NamedTuple):
    machine: Machine
    brief: Brief
    capacity: int  # How many jobs it takes at once.


class Worker(Protocol):
    name: str

    def start(self) -> WorkerInfo:
        """Start a judge, in place of any earlier one. Raises `UsageError`."""

    def alive(self) -> bool:
        """Whether its judge is running."""

    def evaluate(self, job: Job) -> Result:
        """`infra_error` if the judge dies."""

    def stop(self) -> None:
        """End the judge, even one that is starting."""


class DeviceWorker:
    def __init__(self, problem: Problem, card: Card, hidden: Sequence[Path], sharers: int) -> None:
        """`sharers` is the number of workers that divide this machine's cores."""
        self.name = f"CPU worker {card.slot}" if card == CPU else f"the {card.name} {card.uuid[:12]}"
        self._problem, self._card, self._hidden, self._sharers = problem, card, hidden, sharers
        self._judge: Evaluator | None = None

    def start(self) -> WorkerInfo:
        self.stop()
        judge = Evaluator(self._problem, self._card, self._hidden, on_launch=self._hold)
        return WorkerInfo(judge.machine, judge.brief, self.capacity(judge.machine))

    def _hold(self, judge: Evaluator) -> None:
        self._judge = judge

    def capacity(self, machine: Machine) -> int:
        """Compiles overlap on the cores while the GPU times. On the CPU they would disturb the timing."""
        cores = len(os.sched_getaffinity(0)) // self._sharers
        capacity = 1 if self._card == CPU else max(2, min(10, cores - 2))
        return min(capacity, machine.jobs or capacity)

    def alive(self) -> bool:
        judge = self._judge
        return bool(judge and judge.alive)

    def evaluate(self, job: Job) -> Result:
        judge = self._judge
        return judge.evaluate(job) if judge else Result("infra_error", "the judge has stopped")

    def stop(self) -> None:
        judge, self._judge = self._judge, None
        if judge:
            judge.close()
