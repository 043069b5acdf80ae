"""The search: proposers fill the queue, the executor empties it, and the referee decides who leads."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from .archive import Archive
from .budget import Budget
from .evaluator.protocol import Mode, Result, UsageError
from .executors import Executor
from .proposers import Proposer
from .referee import FRUITLESS, Duty, Referee

TICK = 0.1
REST = 2  # Times a confirmation's length, since early gains are soon outdone. Each fruitless one doubles it.
SEED_SECONDS = 10.0
SANITIZE_SECONDS = 4.0
PROFILE_EVERY = 120.0  # Seconds. ncu has the card to itself for several.
BROKEN = 5  # Faults of the machine in a row.


class Loop:
    def __init__(
        self,
        archive: Archive,
        executor: Executor,
        proposers: Sequence[Proposer],
        budget: Budget,
        watch: Callable[[Budget], None],
    ) -> None:
        self.archive, self.executor, self.proposers, self.budget = archive, executor, proposers, budget
        self.referee, self.watch = Referee(archive, budget.settings), watch
        self.running: dict[Future[Result], Duty] = {}
        self.prompting = any(proposer.name == "llm" for proposer in proposers)
        self.confirm_seconds = 5.0  # What the last one took.
        self.began, self.machine_faults, self.profiled = time.monotonic(), 0, -math.inf
        self.rested, self.seeding = 0.0, True
        self.fault: UsageError | None = None

    def run(self) -> str:
        """Returns why it stopped. A fault outside the run is raised, once the leader is settled."""
        while not (why := self._must_stop()):
            if time.monotonic() >= self.rested and self._has_room():
                self._challenge()
            self._screen()
            self._propose()
            if not self.running and self.referee.fruitless < FRUITLESS:
                self._challenge()
            if not self.running and (why := self._nothing_left()):
                break
            self._wait()
        self._finish()
        if self.fault:
            raise self.fault
        troubles = [proposer.trouble for proposer in self.proposers if proposer.trouble]
        if troubles and all(proposer.stuck for proposer in self.proposers):
            raise UsageError(troubles[0])
        return why

    def _must_stop(self) -> str | None:
        if self.fault:
            return str(self.fault)
        draining = max(self.executor.capacity / 2, self.confirm_seconds / 2 * self._busy("confirm")) + 1
        if self.budget.left < min(draining + self._closing_seconds(), self.budget.seconds / 2):
            return None if self._empty_handed() else "the budget is spent"
        return "--target is reached" if self.budget.on_target(self.archive) else None

    def _empty_handed(self) -> bool:
        """However short the budget, the seeds are tried until one is right."""
        any_right = "SELECT 1 FROM candidates WHERE status = 'ok' LIMIT 1"
        return self._seed_waits() and not self.archive.store.value(any_right)

    def _seed_waits(self) -> bool:
        return any(candidate.origin == "seed" for candidate in self.archive.queue(1))

    def _nothing_left(self) -> str | None:
        if any(proposer.under_way for proposer in self.proposers):
            return None
        if why := self.budget.closed(self.archive, self.proposers):
            return why
        if all(proposer.stuck and not proposer.will_return for proposer in self.proposers):
            return "the proposers have nothing left to try"
        return None

    def _challenge(self) -> None:
        if not self._busy("confirm") and (duty := self.referee.challenge()):
            self._start(duty)
        due = (
            self.prompting and not self._busy("confirm") and time.monotonic() > self.profiled + PROFILE_EVERY
        )
        if due and (duty := self.referee.inspection("profile")):
            self.profiled = time.monotonic()
            self._start(duty)

    def _screen(self) -> None:
        if not self._has_room():
            return
        under_way = {duty.candidate.id for duty in self.running.values()}
        for candidate in self.archive.queue(self.executor.capacity):
            if self._has_room() and candidate.id not in under_way:
                self._start(Duty(candidate, "screen"))

    def _propose(self) -> None:
        if self._seeds_first():
            return
        for proposer in self.proposers:
            while (
                not self.budget.closed(self.archive, self.proposers)
                and self.budget.has_turn(proposer, self.proposers)
                and proposer.propose(hungry=self._has_room())
            ):
                self._screen()

    def _seeds_first(self) -> bool:
        """Proposals are better for knowing the seeds' times, but one slow build does not hold them up."""
        early = time.monotonic() < self.began + SEED_SECONDS
        self.seeding = self.seeding and self._seed_waits() and (early or not self.archive.population.elites())
        return self.seeding

    def _start(self, duty: Duty) -> None:
        self.running[self.executor.submit(self.referee.job(duty))] = duty

    def _has_room(self) -> bool:
        return len(self.running) < self.executor.capacity

    def _busy(self, mode: Mode) -> bool:
        return any(duty.mode == mode for duty in self.running.values())

    def _wait(self) -> None:
        """Until a result or a reply comes, or a tick passes. Then keep all that came."""
        futures: list[Future[Any]] = [*self.running, *(f for p in self.proposers for f in p.under_way)]
        wait(futures or [Future()], TICK, FIRST_COMPLETED)
        for proposer in self.proposers:
            try:
                proposer.collect()
            except UsageError as fault:
                self.fault = self.fault or fault
        for future in [future for future in self.running if future.done()]:
            self._record(self.running.pop(future), future.result())
        self.watch(self.budget)

    def _record(self, duty: Duty, result: Result) -> None:
        if self.referee.record(duty, result):
            self.budget.made_at_gain = sum(p.made - len(p.under_way) for p in self.proposers)
        if duty.mode == "confirm" and result.status == "ok":
            self.confirm_seconds = result.seconds
            self.rested = time.monotonic() + REST * 2 ** min(self.referee.fruitless, 3) * result.seconds
        self.machine_faults = self.machine_faults + 1 if result.status == "infra_error" else 0
        if self.machine_faults >= BROKEN:
            self.fault = UsageError(f"The machine keeps failing: {result.reason}\nTry `evolve doctor`.")

    def _finish(self) -> None:
        """Let screenings end in time; then settle the leader. A first one is confirmed however late."""
        while self.running and (self.budget.left > self._closing_seconds() or self._busy("confirm")):
            self._wait()
        if self.running:  # They stay in the queue.
            self.executor.abandon()
            self.running.clear()
        while self.machine_faults < BROKEN and (duties := self._last_duties()):
            for duty in duties:
                self._start(duty)
            while self.running:
                self._wait()

    def _last_duties(self) -> list[Duty]:
        in_time = self.budget.left > self._closing_seconds() / 2
        if (in_time or not self.archive.leader()) and (duty := self.referee.challenge(last=True)):
            return [duty]
        modes: tuple[Mode, ...] = ("sanitize", "profile") if in_time else ("sanitize",)
        return [duty for mode in modes if (duty := self.referee.inspection(mode))]

    def _closing_seconds(self) -> float:
        return self.confirm_seconds + SANITIZE_SECONDS * self.referee.on_card
