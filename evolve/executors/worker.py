"""A worker is one card, with a judge that can be started again. It is the same here and on a Ray node."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ..evaluator.client import Evaluator
from ..evaluator.device import CPU, Card
from ..evaluator.protocol import Brief, Job, Json, Machine, Problem, Result


class Greeting(NamedTuple):
    machine: Machine
    brief: Brief
    room: int  # For so many jobs at once.


class Worker(Protocol):
    name: str

    def start(self) -> Greeting:
        """A new judge, in the place of any other. Raises `UsageError`."""

    def alive(self) -> bool:
        """Whether the judge is."""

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

    def start(self) -> Greeting:
        self.stop()
        judge = _Stoppable(self._hold, self._problem, self._card, self._hidden)
        return Greeting(judge.machine, judge.brief, self.room(judge.machine))

    def _hold(self, judge: Evaluator) -> None:
        self._judge = judge

    def room(self, machine: Machine) -> int:
        """Compiles overlap on the cores while the card times. On the CPU they would disturb the timing."""
        cores = len(os.sched_getaffinity(0)) // self._sharers
        room = 1 if self._card == CPU else max(2, min(10, cores - 2))
        return min(room, machine.jobs or room)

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


class _Stoppable(Evaluator):
    """Hands itself over before the long wait for its judge, so that another thread can close it."""

    def __init__(
        self, hold: Callable[[Evaluator], None], problem: Problem, card: Card, hidden: Sequence[Path]
    ) -> None:
        self._hold = hold
        super().__init__(problem, card, hidden)

    def _greet(self, setup: Json) -> tuple[Machine, Brief]:
        self._hold(self)
        return super()._greet(setup)
