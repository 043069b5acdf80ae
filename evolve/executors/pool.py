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
from ..support.threads import checkpoint, spawn
from .worker import Worker, WorkerInfo

ATTEMPTS = 3  # For a job that ends in `infra_error`, and for restarting a judge.
MAX_KILLS = 2
SETTLE_SECONDS = 1.0  # A node's workers die one by one. A job must not die with two of them.
GRACE_SECONDS = 5.0  # For workers that are slower than the first.
ABANDONED = Result("infra_error", "the job was abandoned")
log = logging.getLogger("evolve")


class NoWorker(UsageError):
    """None came, so no judge has tried the task."""


@dataclass(eq=False)
class PendingJob:
    job: Job
    future: Future[Result] = field(default_factory=Future)
    failed_on: list[Slot] = field(default_factory=list)
    suspect: bool = False  # A judge died under it, so from then on it runs alone.
    shared_judge: bool = False  # In its latest attempt.
    kills: int = 0
    faults: int = 0


@dataclass(eq=False)
class Slot:
    """A worker, and the jobs that it is running."""

    worker: Worker
    state: Literal["off", "starting", "up"] = "off"
    info: WorkerInfo | None = None
    jobs: list[PendingJob] = field(default_factory=list)
    faults: int = 0  # In a row.

    def fits(self, pending: PendingJob) -> bool:
        """A GPU takes one extra screening, since the loop does not count one that is in a slow build."""
        assert self.info
        if any(each.suspect for each in (pending, *self.jobs)):
            return not self.jobs
        spare = pending.job.mode == "screen" and self.info.machine.gpu != "cpu"
        return len(self.jobs) < self.info.capacity + spare


class Pool:
    """An `Executor`, once it has been given workers with `add`, and `open` has returned."""

    machine: Machine
    brief: Brief

    def __init__(self, patience: float = 0) -> None:
        """With no worker, it waits `patience` seconds for one."""
        self._lock = threading.Condition()
        self._slots: list[Slot] = []
        self._waiting: list[PendingJob] = []
        self._primary: Slot | None = None
        self._generation, self._closed = 0, False
        self._patience, self._deadline = patience, time.monotonic() + patience
        self._losses: list[tuple[str, str]] = []  # A worker's name, and the reason.

    def add(self, worker: Worker) -> None:
        with self._lock:
            if not self._closed:
                self._slots.append(slot := Slot(worker))
                self._wake(slot)

    def remove(self, worker: Worker, reason: str) -> None:
        with self._lock:
            if self._closed or not any(slot.worker is worker for slot in self._slots):
                return
            self._slots = [slot for slot in self._slots if slot.worker is not worker]
            self._losses.append((worker.name, reason))
            patience = self._patience if self._primary else min(self._patience, GRACE_SECONDS)
            self._deadline = time.monotonic() + patience
            if self._primary:
                log.warning(f"Going on without {worker.name}: {reason}")
            if self._primary and patience and not self._slots:
                log.warning(f"No worker is left. Waiting {patience:.0f} s for one to join.")
                spawn(partial(self._dispatch_after, patience))
            self._dispatch()

    def open(self, primary: str | None = None) -> None:
        """Wait for a worker. The GPU with the uuid `primary` becomes the primary GPU, if it is among them."""

        def preferred() -> list[Slot]:
            return [slot for slot in self._slots if slot.info and slot.info.machine.uuid == primary]

        with self._lock:
            while not (started := self._started()):
                if reason := self._why_no_worker_can_come():
                    raise (UsageError if self._losses else NoWorker)(reason)
                checkpoint()
                self._lock.wait(0.1)
            if primary:
                self._lock.wait_for(lambda: preferred() or self._started() == self._slots, GRACE_SECONDS)
            self._set_primary((preferred() or started)[0])
            for name, reason in self._losses:
                log.warning(f"Going on without {name}: {reason}")

    @property
    def capacity(self) -> int:
        return max(1, sum(slot.info.capacity for slot in self._slots if slot.info))

    def submit(self, job: Job) -> Future[Result]:
        with self._lock:
            self._waiting.append(pending := PendingJob(job))
            self._dispatch()
        return pending.future

    def abandon(self) -> None:
        """Stop every job and every judge. The next job restarts the judges that it can use."""
        with self._lock:
            self._generation += 1
            wait([spawn(slot.worker.stop) for slot in self._slots], GRACE_SECONDS)
            for slot in self._slots:
                self._waiting += slot.jobs
                slot.jobs, slot.state = [], "starting" if slot.state == "starting" else "off"
            self._answer_all(ABANDONED)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _started(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.info]

    def _why_no_worker_can_come(self) -> str | None:
        if self._closed:
            return ABANDONED.reason
        if self._slots or time.monotonic() < self._deadline:
            return None
        waited = f"No worker joined in {self._patience:.0f} s. Add one with `ray start`, or free one."
        return waited if not self._losses or (self._primary and self._patience) else self._losses[-1][1]

    def _set_primary(self, slot: Slot) -> None:
        assert slot.info
        self._primary, self.machine, self.brief = slot, slot.info.machine, slot.info.brief

    def _dispatch(self) -> None:
        """Oldest job first. One that has to wait keeps later ones off its slot, so that it cannot starve."""
        self._lock.notify_all()
        if self._primary and self._primary not in self._slots and (started := self._started()):
            self._set_primary(min(started, key=lambda slot: slot.state != "up"))
        if reason := self._why_no_worker_can_come():
            self._answer_all(Result("infra_error", reason))
        reserved: list[Slot] = []
        for pending in list(self._waiting):
            slots = [slot for slot in self._slots if pending.job.mode == "screen" or slot is self._primary]
            for slot in slots:
                self._wake(slot)
            if ready := [slot for slot in slots if slot.state == "up" and slot not in reserved]:
                if (slot := self._choose(pending, ready)).fits(pending):
                    self._assign(pending, slot)
                else:
                    reserved.append(slot)

    def _dispatch_after(self, seconds: float) -> None:
        time.sleep(seconds)
        with self._lock:
            self._dispatch()

    def _choose(self, pending: PendingJob, slots: list[Slot]) -> Slot:
        return min(
            slots,
            key=lambda s: (s in pending.failed_on, not s.fits(pending), len(s.jobs), s is self._primary),
        )

    def _answer_all(self, result: Result) -> None:
        jobs, self._waiting = self._waiting, []
        for pending in jobs:
            pending.future.set_result(result)

    def _wake(self, slot: Slot) -> None:
        if slot.state == "off" and not slot.jobs:
            slot.state, slot.faults = "starting", 0
            spawn(partial(self._start, slot, self._generation))

    def _start(self, slot: Slot, generation: int) -> None:
        info, reason, attempts = None, "", ATTEMPTS if slot.info else 1
        while not info and attempts and generation == self._generation:
            try:
                info = slot.worker.start()
            except Exception as error:  # noqa: BLE001 - jobs wait for this slot, whatever went wrong
                reason, attempts = str(error), attempts - 1
        with self._lock:
            if generation != self._generation:
                wait([spawn(slot.worker.stop)], GRACE_SECONDS)
                slot.state = "off"
            elif info:
                if self._primary and not slot.info:
                    baseline = text.microseconds(info.machine.baseline_us)
                    log.info(f"Joined: {slot.worker.name}, where the baseline takes {baseline}.")
                    for warning in text.machine_warnings(info.machine):
                        if warning not in text.machine_warnings(self.machine):
                            log.warning(warning)
                slot.state, slot.info = "up", info
            else:
                self.remove(slot.worker, reason)
            self._dispatch()

    def _assign(self, pending: PendingJob, slot: Slot) -> None:
        self._waiting.remove(pending)
        slot.jobs.append(pending)
        for each in slot.jobs:
            each.shared_judge = len(slot.jobs) > 1
        spawn(partial(self._attempt, pending, slot))

    def _attempt(self, pending: PendingJob, slot: Slot) -> None:
        result, died = _try(slot.worker, pending)
        with self._lock:
            if pending not in slot.jobs:  # Abandoned.
                return
            slot.jobs.remove(pending)
            slot.faults = slot.faults + 1 if result and result.status == "infra_error" else 0
            if died or slot.faults >= ATTEMPTS:  # A GPU that is broken then fails to start, and is removed.
                slot.state = "off"
            if result and (verdict := _verdict(pending, result, died)):
                pending.future.set_result(verdict)
            else:
                if result:
                    say = log.warning if died else log.debug
                    say(f"A job is tried again, after it failed on {slot.worker.name}: {result.reason}")
                pending.failed_on.append(slot)
                self._waiting.insert(0, pending)
            self._dispatch()


def _try(worker: Worker, pending: PendingJob) -> tuple[Result | None, bool]:
    """The result, or None if the judge was dead before the job came. And whether it is dead now."""
    if pending.suspect:
        time.sleep(SETTLE_SECONDS)
    try:
        if pending.future.done() or not worker.alive():
            return None, True
        result = worker.evaluate(pending.job)
        return result, result.status == "infra_error" and not worker.alive()
    except Exception as error:  # noqa: BLE001 - the loop waits for an answer
        return Result("infra_error", f"the worker failed: {type(error).__name__}: {error}"[:500]), False


def _verdict(pending: PendingJob, result: Result, died: bool) -> Result | None:
    """None if the job is to be tried again. A judge's death counts only against its sole job."""
    if died:
        pending.suspect = True
        pending.kills += not pending.shared_judge
        reason = (
            f"it killed {MAX_KILLS} workers, each with no other job on it. The last time, {result.reason}"
        )
        return Result("crashed", reason) if pending.kills >= MAX_KILLS else None
    pending.faults += result.status == "infra_error"
    return result if result.status != "infra_error" or pending.faults >= ATTEMPTS else None
