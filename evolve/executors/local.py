"""The GPUs of this machine, with a judge on each."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ..evaluator import device, formats
from ..evaluator.device import CPU, Card
from ..evaluator.protocol import Problem
from ..settings import Settings
from .pool import Pool
from .worker import DeviceWorker

log = logging.getLogger("evolve")


def on_this_machine(
    problem: Problem, gpu: str, settings: Settings, hidden: Sequence[Path], primary: str | None
) -> Pool:
    return Local(problem, device.select(gpu, settings.workers, settings.devices, primary), hidden)


class Local(Pool):
    def __init__(
        self, task: str | Problem, card: Card | Sequence[Card], hidden: Sequence[Path] = (), others: int = 0
    ) -> None:
        """Of several GPUs, the first is the primary GPU. So many `others` share this machine's cores."""
        super().__init__()
        problem = formats.find(task) if isinstance(task, str) else task
        cards = [card] if isinstance(card, Card) else card
        try:
            for each in cards:
                self.add(DeviceWorker(problem, each, hidden, len(cards) + others))
            self.open(cards[0].key)
        except BaseException:
            self.close()
            raise
        if cards[0] == CPU and len(cards) > (cores := len(os.sched_getaffinity(0))):
            log.warning(f"{len(cards)} workers share {cores} cores, so they disturb each other's times.")
