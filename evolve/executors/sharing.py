"""Divides a command's workers among runs that search at the same time."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ..evaluator import device
from ..evaluator.protocol import Problem
from ..settings import Settings
from . import Executor, local, open_executor
from .connection import ActorLost, Connection

POLL_SECONDS = 1.0


class Workers:
    """Each is known by a key. On this machine that is a GPU's own, and on Ray it is only a place in line."""

    def __init__(self, gpu: str, settings: Settings, cluster: Connection | None) -> None:
        self._gpu, self._most, self._cluster = gpu, settings.workers, cluster
        cards = [] if cluster else device.select(gpu, settings.workers, settings.devices)
        self._cards = {card.key: card for card in cards}
        self._count, self._counted = 0, -math.inf

    def keys(self) -> list[str]:
        """A cluster's change as nodes come and go. While it has none, one run waits for the first."""
        if not self._cluster:
            return list(self._cards)
        if time.monotonic() > self._counted + POLL_SECONDS:
            with contextlib.suppress(ActorLost):
                self._count, self._counted = self._cluster.offer(self._gpu)[0], time.monotonic()
        return [str(number) for number in range(max(1, min(self._count, self._most or self._count)))]

    def open(
        self,
        keys: Sequence[str],
        problem: Problem,
        gpu: str,
        settings: Settings,
        hidden: Sequence[Path],
        primary: str | None,
    ) -> AbstractContextManager[Executor]:
        """An executor on these workers. One that has them all may choose as a single run does."""
        if self._cluster or len(keys) == len(self._cards):
            return open_executor(problem, gpu, replace(settings, workers=len(keys)), hidden, primary)
        return local.Local(problem, [self._cards[key] for key in keys], hidden, len(self._cards) - len(keys))


@contextlib.contextmanager
def workers(gpu: str, settings: Settings) -> Iterator[Workers]:
    """The runs share one connection to Ray."""
    with Connection(settings.ray) if settings.ray else contextlib.nullcontext() as cluster:
        yield Workers(gpu, settings, cluster)
