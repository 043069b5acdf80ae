"""The search loop: proposers fill the queue, an executor empties it, and results go to the archive."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ..evaluator.protocol import UsageError
from ..executors import Executor
from ..settings import Settings
from . import scheduler, stopping
from .archive import Archive
from .evaluations import Evaluations
from .promotion import Promotion
from .proposals import Proposals
from .snapshot import Snapshot

TICK_SECONDS = 0.1


class Loop:
    def __init__(
        self, archive: Archive, executor: Executor, proposals: Proposals, settings: Settings, started: float
    ) -> None:
        """The budget counts from `started`, a reading of `time.monotonic`."""
        self.archive, self.proposals, self.settings, self.started = archive, proposals, settings, started
        self.promotion = Promotion(archive)
        self.evaluations = Evaluations(archive, executor, settings, self.elapsed)

    def run(self, on_progress: Callable[[Snapshot], None]) -> str:
        """Search until a limit is reached, and return which. Raise a fault after the final evaluations."""
        while True:
            self.record_results()
            state = self.snapshot()
            on_progress(state)
            if scheduler.wants_proposals(state) and self.proposals.make_one(
                state.has_room and not state.queue
            ):
                continue
            if request := scheduler.next_request(state):
                self.evaluations.start(request)
            elif stopping.should_abandon(state):
                self.evaluations.abandon()
            elif state.running or not (reason := stopping.stop_reason(state)):
                self.wait()
            elif state.fault:
                raise UsageError(state.fault)
            else:
                return reason

    def record_results(self) -> None:
        """Write finished evaluations and new replies to the archive, in one commit."""
        with self.archive.store.batch():
            for request, result in self.evaluations.take_finished():
                if self.promotion.record(request, result):
                    self.proposals.note_gain()
            self.proposals.collect()

    def snapshot(self) -> Snapshot:
        evaluations, elapsed, budget = self.evaluations, self.elapsed(), self.settings.seconds
        return Snapshot(
            elapsed=elapsed,
            budget=budget,
            target_us=self.settings.target,
            has_limit=self.settings.has_limit,
            capacity=evaluations.executor.capacity,
            running=dict(evaluations.running.values()),
            queue=evaluations.queue(),
            slow_builds=evaluations.slow_builds,
            lead=self.promotion.lead(past_budget=elapsed > budget),
            supply=self.proposals.supply(),
            durations=evaluations.durations(),
            last_finished=dict(evaluations.last_finished),
            fault=evaluations.fault or self.proposals.fault,
            machine_is_broken=evaluations.fault is not None,
            abandoned=evaluations.abandoned,
        )

    def wait(self) -> None:
        """Sleep until a result or a reply comes, or for one tick."""
        futures: list[Future[Any]] = [*self.evaluations.running, *self.proposals.pending()]
        wait(futures or [Future()], TICK_SECONDS, FIRST_COMPLETED)

    def elapsed(self) -> float:
        return time.monotonic() - self.started
