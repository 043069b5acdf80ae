"""Judges for several problems on one GPU. They start at once, and use the GPU one at a time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from evolve.evaluator import formats
from evolve.evaluator.client import Evaluator
from evolve.evaluator.device import Card
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.protocol import Job, Result, UsageError
from evolve.support.threads import spawn


class Judges(contextlib.ExitStack):
    """Each has a lock of its own, which is held here: it gets through its imports, and waits for the GPU."""

    def __init__(self, tasks: Sequence[Path], card: Card) -> None:
        super().__init__()
        self._card = card
        self._waiting = {
            task: self._start(task, replace(card, slot=1000 + number))
            for number, task in enumerate(dict.fromkeys(tasks))
        }

    def _start(self, task: Path, card: Card) -> tuple[contextlib.ExitStack, Future[Evaluator]]:
        hold = self.enter_context(contextlib.ExitStack())
        hold.enter_context(hold.enter_context(contextlib.closing(GpuLock(card.key))).exclusive())
        judge = spawn(lambda: Evaluator(formats.find(os.fspath(task)), card))
        self.callback(judge.add_done_callback, _dismiss)
        return hold, judge

    def check(self, task: Path, sources: Sequence[str]) -> Iterator[Result]:
        """As `evolve check` does. Once for each task, whose judge then leaves the GPU."""
        hold, starting = self._waiting.pop(task)
        with contextlib.closing(GpuLock(self._card.key)) as turn, turn.exclusive():
            hold.close()
            try:
                judge = starting.result()
            except UsageError as error:
                yield from [Result("infra_error", str(error))] * len(sources)
                return
            with contextlib.closing(judge):
                for source in sources:
                    yield judge.evaluate(Job(source, "compare"))


def _dismiss(judge: Future[Evaluator]) -> None:
    if not judge.exception():
        judge.result().close()
