"""What one job works with: the card, the task, and the programs that it has started."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..device import CPU, Card
from ..ipc.arena import Spare
from ..protocol import Job, Machine
from ..sandbox import builds
from ..sandbox.forkserver import ForkServer
from ..task import Case, Task
from . import stats
from .gpu_lock import GpuLock
from .trial import Trial
from .worker_handle import WorkerHandle

BUILD_SECONDS = 400  # `load_inline` takes about 90.
COMPILE_SECONDS = 150


@dataclass
class Station:
    """What all jobs on one card share."""

    card: Card
    task: Task
    forks: ForkServer
    machine: Machine
    lag_us: float | None = None  # What an honest worker's lap takes on the judge's clock, beyond its time.
    baseline: list[float] = field(default_factory=list)  # Its time for each ranked case.
    seats: int | None = None  # How many programs fit in the card's memory.
    entrants: set[WorkerHandle] = field(default_factory=set)
    spare: Spare = field(default_factory=Spare)

    @property
    def policy(self) -> stats.Policy:
        return stats.CPU if self.card == CPU else stats.GPU


@dataclass
class Bench:
    station: Station
    job: Job
    turn: GpuLock

    def trial(self, case: Case) -> Trial:
        return Trial(self.station.task, case)

    @contextlib.contextmanager
    def enter(self, source: str, wrapper: Sequence[str] = (), script: bool = False) -> Iterator[WorkerHandle]:
        station = self.station
        slowdown = 4 if wrapper else 1
        entrant = WorkerHandle(
            source, station.task, self.turn, station.spare, self._timeout(source) * slowdown
        )
        station.entrants.add(entrant)
        try:
            entrant.start(
                station.forks, f"{station.machine.name} {station.machine.versions}", wrapper, script
            )
            yield entrant
        finally:
            entrant.close()
            station.entrants.discard(entrant)

    def _timeout(self, source: str) -> float:
        task = self.station.task
        if self.job.timeout and source != task.baseline:
            return self.job.timeout
        compiles_slowly = re.search(r"torch\.compile|autotune|\bnvcc\b", source)
        return (
            task.timeout
            + BUILD_SECONDS * builds.builds_extension(source)
            + COMPILE_SECONDS * bool(compiles_slowly)
        )
