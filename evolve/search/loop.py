"""The search: proposers fill the queue, the executor empties it, and the referee decides who leads."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from typing import Any

from ..evaluator.protocol import Mode, Result, UsageError
from ..executors import Executor
from ..programs import features
from ..proposers import Proposer
from ..proposers.agent import Study
from ..proposers.llm import inbox
from ..storage.records import Candidate
from .archive import Archive
from .budget import Budget, Pace
from .referee import FRUITLESS, Duty, Referee

TICK, LONG_TICK = 0.1, 0.5
REST = 2  # Times a confirmation's length, since early gains are soon outdone. Each fruitless one doubles it.
BEFORE_PROPOSING, BEFORE_CROWNING = 10.0, 30.0  # The most seconds to wait for the seeds' times.
SANITIZE_SECONDS = 4.0
PROFILE_EVERY = 120.0  # Seconds. ncu has the card to itself for several.
KEEP_EVERY = 1.0  # Seconds.
BROKEN = 5  # Faults of the machine in a row.
SPENT = "the budget is spent"
log = logging.getLogger("evolve")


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
        self.referee, self.pace, self.watch = Referee(archive, budget.settings), Pace(archive), watch
        self.running: dict[Future[Result], Duty] = {}
        self.stashed: set[Future[Result]] = set()
        self.home, self.start_up = executor.machine, budget.elapsed
        seeds = (each for each in archive.queue(100) if each.origin == "seed")
        self.slow_builds = {seed.id for seed in seeds if _builds_slowly(archive.source(seed))}
        self.began = self.kept = self.rested = time.monotonic()
        self.profiled = -math.inf if any(proposer.name == "llm" for proposer in proposers) else math.inf
        self.next: Candidate | None = None  # The first in the queue that waits for room.
        self.machine_faults = 0
        self.fault: UsageError | None = None

    def run(self) -> str:
        """Returns why it stopped. A fault outside the run is raised, once the leader is settled."""
        inbox.recover(Study(self.archive, self.budget.settings))
        self.referee.recover()
        self.archive.write_best()  # A kill can part it from the archive.
        try:
            why = self._search_and_settle()
        except KeyboardInterrupt:
            self._keep()
            raise
        if self.fault:
            raise self.fault
        troubles = [proposer.trouble for proposer in self.proposers if proposer.trouble]
        if troubles and all(proposer.stuck for proposer in self.proposers):
            raise UsageError(troubles[0])
        return why

    def _search_and_settle(self) -> str:
        while True:
            why = self._search()
            whole = self._drain()
            self._until_none(self._last_challenge)
            if why != SPENT or not whole or self._must_stop():  # Else it was settled with time to spare.
                self._until_none(self._last_inspections)
                return why

    def _search(self) -> str:
        while not (why := self._must_stop()):
            self._dispatch()
            self._propose(hungry=True)
            if not self.running and self._has_room() and self.referee.fruitless < FRUITLESS:
                self._challenge()
            if not self.running and (why := self._nothing_left()):
                break
            if self._wait():
                self._dispatch()  # The judge works while we write.
                self._write()
        return why

    def _write(self) -> None:
        """In one commit. While the queue is stocked, quick screenings and replies wait to share one."""
        done = {future: duty for future, duty in self.running.items() if future.done()}
        routine = all(
            duty.mode == "screen" and job.result().status != "infra_error" for job, duty in done.items()
        )
        if routine and not self._due():
            for future in [future for future in done if future not in self.stashed]:
                self.referee.stash(done[future], future.result())
                self.stashed.add(future)
            return
        with self.archive.store.batch():
            self._keep()
            if not self._must_stop():
                self._propose(hungry=False)

    def _due(self) -> bool:
        return not self.next or time.monotonic() > self.kept + KEEP_EVERY

    def _must_stop(self) -> str | None:
        if self.fault:
            return str(self.fault)
        if self._within(self.pace.screening) and not self._seed_is_owed():
            return SPENT
        return "--target is reached" if self.budget.on_target(self.archive) else None

    def _within(self, seconds: float) -> bool:
        """Whether no more than these are left before the run has to close."""
        left, confirmation = self.budget.left, self.pace.confirmation
        closing = seconds + confirmation + SANITIZE_SECONDS * self.referee.on_card
        closing += self.start_up * any(map(self._overdue, self.running))  # To stop it costs a judge.
        if left >= min(closing, self.budget.seconds / 2):
            return False
        return left < closing - confirmation / 2 or bool(self.referee.challenge(last=True))

    def _overdue(self, job: Future[Result]) -> bool:
        duty = self.running[job]
        late = time.monotonic() > duty.since + 2 * self.pace.screening + 1
        return late and duty.mode == "screen" and not job.done()

    def _seed_is_owed(self) -> bool:
        """A seed is worth a little overtime, and any amount until one is right."""
        seed_is_next = self.next and self._urgency(self.next) == (False, False)
        if seed_is_next and self.budget.left > self.pace.confirmation / 2:
            return True
        any_right = self.archive.store.value("SELECT 1 FROM candidates WHERE status = 'ok' LIMIT 1")
        can_try = self.running or self.executor.capacity or self.budget.left > 0
        return bool(can_try and not any_right and self._seed_waits())

    def _seed_waits(self, seconds: float = math.inf) -> bool:
        early = time.monotonic() < self.began + seconds
        return early and any(candidate.origin == "seed" for candidate in self.archive.queue(1))

    def _nothing_left(self) -> str | None:
        if self.archive.queue(1) or any(proposer.pending for proposer in self.proposers):
            return None
        if why := self.budget.closed(self.archive, self.proposers):
            return why
        if all(proposer.stuck and not proposer.will_retry for proposer in self.proposers):
            return "the proposers have nothing left to try"
        return None

    def _dispatch(self) -> None:
        if self._has_room() and not self._busy("confirm") and self._worth_confirming():
            self._challenge()
        self._screen()

    def _worth_confirming(self) -> bool:
        """Not among the seeds, nor so near the end that the last confirmation will do for both."""
        budget, pace = self.budget, self.pace
        if self.referee.retiming():
            return True
        if time.monotonic() < self.rested or self._seed_waits(BEFORE_CROWNING):
            return False
        left = budget.left
        if budget.proposals < math.inf and self.archive.leader():
            to_screen = budget.proposals - budget.made + self.archive.queued()
            left = min(left, to_screen * pace.screening / max(1, self.executor.capacity))
        return bool(budget.settings.target) or left > (2 + REST) * pace.confirmation

    def _challenge(self) -> None:
        if duty := self.referee.challenge():
            self._start(duty)
        elif time.monotonic() > self.profiled + PROFILE_EVERY and (
            duty := self.referee.inspection("profile")
        ):
            self.profiled = time.monotonic()
            self._start(duty)

    def _screen(self) -> None:
        pending = {duty.candidate.id for duty in self.running.values()}
        queue = self.archive.queue(self.executor.capacity + len(pending) + len(self.slow_builds) + 1)
        waiting = sorted((each for each in queue if each.id not in pending), key=self._urgency)
        while waiting and self._has_room():
            self._start(Duty(waiting.pop(0), "screen"))
        self.next = waiting[0] if waiting else None

    def _urgency(self, candidate: Candidate) -> tuple[bool, bool]:
        return candidate.origin != "seed", candidate.id in self.slow_builds

    def _propose(self, hungry: bool) -> None:
        """Proposals are better for knowing the seeds' times, but one slow build does not hold them up."""
        if self._seed_waits(BEFORE_PROPOSING) or (
            self._seed_waits() and not self.archive.population.elites()
        ):
            return
        for proposer in self.proposers:
            while (
                not self.budget.closed(self.archive, self.proposers)
                and self.budget.has_turn(proposer, self.proposers)
                and proposer.propose(hungry and self._has_room())
            ):
                if hungry:
                    self._screen()

    def _start(self, duty: Duty) -> None:
        if duty.mode == "confirm" and duty == self.referee.retiming():
            log.info(f"The card or the libraries differ from before, so {duty.candidate.id} is timed again.")
        self.running[self.executor.submit(self.referee.job(duty))] = replace(duty, since=time.monotonic())

    def _has_room(self) -> bool:
        return sum(not future.done() for future in self.running) < self.executor.capacity

    def _busy(self, mode: Mode) -> bool:
        return any(duty.mode == mode for duty in self.running.values())

    def _wait(self) -> bool:
        """Until a result comes, or a reply that is needed, or a tick passes. True if any came."""
        self.watch(self.budget)
        replies = [future for proposer in self.proposers for future in proposer.pending]
        due = self._due()
        futures: list[Future[Any]] = (
            [*self.running, *replies] if due else [*self.running.keys() - self.stashed]
        )
        wait(futures or [Future()], TICK if due else LONG_TICK, FIRST_COMPLETED)
        self._follow_home()
        return any(future.done() for future in futures)

    def _follow_home(self) -> None:
        if (home := self.executor.machine) is not self.home:
            self.home = home
            self.archive.move_to(home, self.executor.brief)

    def _keep(self) -> None:
        for future in [future for future in self.running if future.done()]:
            self._record(self.running.pop(future), future.result())
        self.stashed.clear()
        self.kept = time.monotonic()
        for proposer in self.proposers:
            try:
                proposer.collect()
            except UsageError as fault:
                self.fault = self.fault or fault

    def _record(self, duty: Duty, result: Result) -> None:
        if self.referee.record(duty, result):
            self.budget.made_at_gain = sum(p.made - len(p.pending) for p in self.proposers)
        self.pace.note(duty.mode, result)
        if duty.mode == "confirm" and result.status == "ok":
            self.rested = time.monotonic() + REST * 2 ** min(self.referee.fruitless, 3) * result.seconds
        self.machine_faults = self.machine_faults + 1 if result.status == "infra_error" else 0
        if self.machine_faults >= BROKEN:
            self.fault = UsageError(f"The machine keeps failing: {result.reason}\nTry `evolve doctor`.")

    def _drain(self) -> bool:
        """Let jobs end, but not a screening that would hold the run up. False if one was stopped."""
        self.next = None
        while self.running:
            if all(map(self._overdue, self.running)) and self._within(0):
                self.executor.abandon()  # They stay in the queue.
                self.running.clear()
                return False
            if self._wait():
                self._keep()
        return True

    def _until_none(self, due: Callable[[], list[Duty]]) -> None:
        while self.machine_faults < BROKEN and (duties := due()):
            for duty in duties:
                self._start(duty)
            self._drain()

    def _last_challenge(self) -> list[Duty]:
        """A first leader is confirmed however late."""
        wanted = self.budget.left > self.pace.confirmation / 2 or not self.archive.leader()
        return [duty] if wanted and (duty := self.referee.challenge(last=True)) else []

    def _last_inspections(self) -> list[Duty]:
        """A leader that fails one hands the lead back, or leaves the place empty."""
        modes: tuple[Mode, ...] = (
            ("sanitize", "profile") if self.budget.left > SANITIZE_SECONDS else ("sanitize",)
        )
        return self._last_challenge() or [duty for mode in modes if (duty := self.referee.inspection(mode))]


def _builds_slowly(source: str) -> bool:
    return any(found.name in ("load_inline", "torch.compile") for found in features.techniques(source))
