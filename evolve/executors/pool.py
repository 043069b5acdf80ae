"""Shares jobs among workers that come, die and go, and finds out which kernel it is that kills them.

Every change of state is made under one lock, and ends in `_dispatch`. Whatever waits does so in a thread.
"""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Self

from ..evaluator.protocol import Brief, Job, Machine, Result, UsageError
from ..support import text
from ..support.threads import spawn
from .worker import Greeting, Worker

ATTEMPTS = 3  # Of a job that the machine spoils, and of a judge that has started before.
KILLS = 2
SETTLE_SECONDS = 1.0  # A node's workers die one by one. A job must not die with two of them.
GRACE_SECONDS = 5.0  # For workers that are slower than the first.
ABANDONED = Result("infra_error", "the job was abandoned")
log = logging.getLogger("evolve")


@dataclass(eq=False)
class Errand:
    job: Job
    future: Future[Result] = field(default_factory=Future)
    failed_on: list[Seat] = field(default_factory=list)
    suspect: bool = False  # A judge died under it, so from then on it runs alone.
    had_company: bool = False  # In its latest attempt.
    kills: int = 0
    faults: int = 0


@dataclass(eq=False)
class Seat:
    worker: Worker
    state: Literal["off", "starting", "up"] = "off"
    greeting: Greeting | None = None
    errands: list[Errand] = field(default_factory=list)
    faults: int = 0  # In a row.

    def fits(self, errand: Errand) -> bool:
        """A card takes one screening too many, since the loop does not count one that is in a slow build."""
        assert self.greeting
        if any(each.suspect for each in (errand, *self.errands)):
            return not self.errands
        spare = errand.job.mode == "screen" and self.greeting.machine.gpu != "cpu"
        return len(self.errands) < self.greeting.room + spare


class Pool:
    """An `Executor`, once it has been given workers with `add`, and `open` has returned."""

    machine: Machine
    brief: Brief

    def __init__(self, patience: float = 0) -> None:
        """With no worker, it waits `patience` seconds for one."""
        self._lock = threading.Condition()
        self._seats: list[Seat] = []
        self._waiting: list[Errand] = []
        self._home: Seat | None = None
        self._era, self._closed = 0, False
        self._patience, self._deadline = patience, time.monotonic() + patience
        self._losses: list[tuple[str, str]] = []  # A worker's name, and the reason.

    def add(self, worker: Worker) -> None:
        with self._lock:
            if not self._closed:
                self._seats.append(seat := Seat(worker))
                self._wake(seat)

    def remove(self, worker: Worker, reason: str) -> None:
        with self._lock:
            if self._closed or not any(seat.worker is worker for seat in self._seats):
                return
            self._seats = [seat for seat in self._seats if seat.worker is not worker]
            self._losses.append((worker.name, reason))
            patience = self._patience if self._home else min(self._patience, GRACE_SECONDS)
            self._deadline = time.monotonic() + patience
            if self._home:
                log.warning(f"Going on without {worker.name}: {reason}")
            if self._home and patience and not self._seats:
                log.warning(f"No worker is left. Waiting {patience:.0f} s for one to join.")
                spawn(partial(self._dispatch_after, patience))
            self._dispatch()

    def open(self, home: str | None = None) -> None:
        """Wait for a worker. The card with the uuid `home` becomes the home card, if it is among them."""

        def preferred() -> list[Seat]:
            return [seat for seat in self._seats if seat.greeting and seat.greeting.machine.uuid == home]

        with self._lock:
            while not (greeted := self._greeted()):
                if reason := self._hopeless():
                    raise UsageError(reason)
                self._lock.wait(0.1)
            if home:
                self._lock.wait_for(lambda: preferred() or self._greeted() == self._seats, GRACE_SECONDS)
            self._move_home((preferred() or greeted)[0])
            for name, reason in self._losses:
                log.warning(f"Going on without {name}: {reason}")

    @property
    def capacity(self) -> int:
        return max(1, sum(seat.greeting.room for seat in self._seats if seat.greeting))

    def submit(self, job: Job) -> Future[Result]:
        with self._lock:
            self._waiting.append(errand := Errand(job))
            self._dispatch()
        return errand.future

    def abandon(self) -> None:
        """No judge is left either. The next job starts those that it can use."""
        with self._lock:
            self._era += 1
            wait([spawn(seat.worker.stop) for seat in self._seats], GRACE_SECONDS)
            for seat in self._seats:
                self._waiting += seat.errands
                seat.errands, seat.state = [], "starting" if seat.state == "starting" else "off"
            self._answer_all(ABANDONED)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _greeted(self) -> list[Seat]:
        return [seat for seat in self._seats if seat.greeting]

    def _hopeless(self) -> str | None:
        if self._closed:
            return ABANDONED.reason
        if self._seats or time.monotonic() < self._deadline:
            return None
        waited = f"No worker joined in {self._patience:.0f} s. Add one with `ray start`, or free one."
        return waited if not self._losses or (self._home and self._patience) else self._losses[-1][1]

    def _move_home(self, seat: Seat) -> None:
        assert seat.greeting
        self._home, self.machine, self.brief = seat, seat.greeting.machine, seat.greeting.brief

    def _dispatch(self) -> None:
        """Oldest job first. One that has to wait keeps later ones off its seat, so that it cannot starve."""
        self._lock.notify_all()
        if self._home and self._home not in self._seats and (greeted := self._greeted()):
            self._move_home(min(greeted, key=lambda seat: seat.state != "up"))
        if reason := self._hopeless():
            self._answer_all(Result("infra_error", reason))
        promised: list[Seat] = []
        for errand in list(self._waiting):
            seats = [seat for seat in self._seats if errand.job.mode == "screen" or seat is self._home]
            for seat in seats:
                self._wake(seat)
            if ready := [seat for seat in seats if seat.state == "up" and seat not in promised]:
                if (seat := self._choose(errand, ready)).fits(errand):
                    self._assign(errand, seat)
                else:
                    promised.append(seat)

    def _dispatch_after(self, seconds: float) -> None:
        time.sleep(seconds)
        with self._lock:
            self._dispatch()

    def _choose(self, errand: Errand, seats: list[Seat]) -> Seat:
        return min(
            seats, key=lambda s: (s in errand.failed_on, not s.fits(errand), len(s.errands), s is self._home)
        )

    def _answer_all(self, result: Result) -> None:
        errands, self._waiting = self._waiting, []
        for errand in errands:
            errand.future.set_result(result)

    def _wake(self, seat: Seat) -> None:
        if seat.state == "off" and not seat.errands:
            seat.state, seat.faults = "starting", 0
            spawn(partial(self._start, seat, self._era))

    def _start(self, seat: Seat, era: int) -> None:
        greeting, reason, attempts = None, "", ATTEMPTS if seat.greeting else 1
        while not greeting and attempts and era == self._era:
            try:
                greeting = seat.worker.start()
            except Exception as error:  # noqa: BLE001 - jobs wait for this seat, whatever went wrong
                reason, attempts = str(error), attempts - 1
        with self._lock:
            if era != self._era:
                wait([spawn(seat.worker.stop)], GRACE_SECONDS)
                seat.state = "off"
            elif greeting:
                if self._home and not seat.greeting:
                    baseline = text.microseconds(greeting.machine.baseline_us)
                    log.info(f"Joined: {seat.worker.name}, where the baseline takes {baseline}.")
                    for warning in text.machine_warnings(greeting.machine):
                        if warning not in text.machine_warnings(self.machine):
                            log.warning(warning)
                seat.state, seat.greeting = "up", greeting
            else:
                self.remove(seat.worker, reason)
            self._dispatch()

    def _assign(self, errand: Errand, seat: Seat) -> None:
        self._waiting.remove(errand)
        seat.errands.append(errand)
        for each in seat.errands:
            each.had_company = len(seat.errands) > 1
        spawn(partial(self._attempt, errand, seat))

    def _attempt(self, errand: Errand, seat: Seat) -> None:
        result, died = _try(seat.worker, errand)
        with self._lock:
            if errand not in seat.errands:  # Abandoned.
                return
            seat.errands.remove(errand)
            seat.faults = seat.faults + 1 if result and result.status == "infra_error" else 0
            if died or seat.faults >= ATTEMPTS:  # A card that is broken then fails to start, and is removed.
                seat.state = "off"
            if result and (verdict := _verdict(errand, result, died)):
                errand.future.set_result(verdict)
            else:
                if result:
                    say = log.warning if died else log.debug
                    say(f"A job is tried again, after it failed on {seat.worker.name}: {result.reason}")
                errand.failed_on.append(seat)
                self._waiting.insert(0, errand)
            self._dispatch()


def _try(worker: Worker, errand: Errand) -> tuple[Result | None, bool]:
    """The result, or None if the judge was dead before the job came. And whether it is dead now."""
    if errand.suspect:
        time.sleep(SETTLE_SECONDS)
    try:
        if errand.future.done() or not worker.alive():
            return None, True
        result = worker.evaluate(errand.job)
        return result, result.status == "infra_error" and not worker.alive()
    except Exception as error:  # noqa: BLE001 - the loop waits for an answer
        return Result("infra_error", f"the worker failed: {type(error).__name__}: {error}"[:500]), False


def _verdict(errand: Errand, result: Result, died: bool) -> Result | None:
    """None if the job is to be tried again. A death counts only against a job that had the judge alone."""
    if died:
        errand.suspect = True
        errand.kills += not errand.had_company
        reason = f"it killed {KILLS} workers, each with no other job on it. The last time, {result.reason}"
        return Result("crashed", reason) if errand.kills >= KILLS else None
    errand.faults += result.status == "infra_error"
    return result if result.status != "infra_error" or errand.faults >= ATTEMPTS else None
