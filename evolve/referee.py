"""Which jobs a run needs beyond screening: a challenger's second look, and the leader's inspection."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from .archive import Archive
from .evaluator import stats
from .evaluator.protocol import Job, Mode, Result
from .records import FAILURES, Candidate
from .settings import Settings
from .text import microseconds

FRUITLESS = 3  # Challengers come best first, so past so many the rest are noise too.
log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Duty:
    candidate: Candidate
    mode: Mode
    rival: Candidate | None = None


class Referee:
    def __init__(self, archive: Archive, settings: Settings) -> None:
        self.archive, self.store, self.settings = archive, archive.store, settings
        self.on_card = archive.gpu != "cpu"
        self.margin = (stats.GPU if self.on_card else stats.CPU).margin
        self.spoiled: set[tuple[str, Mode]] = set()  # Left for the next command to try again.
        self.fruitless = 0  # Right challengers in a row that were no faster.

    def job(self, duty: Duty) -> Job:
        return Job(
            self.archive.source(duty.candidate),
            duty.mode,
            rival=self.archive.source(duty.rival) if duty.rival else None,
            bar=self.store.value("SELECT min(score) FROM candidates WHERE status = 'ok'"),
            timeout=self.settings.timeout,
            allow_input_writes=self.settings.allow_input_writes,
            submission_rules=self.settings.submission_rules,
            assembly=duty.mode == "confirm",
        )

    def challenge(self, last: bool = False) -> Duty | None:
        """The confirmation that is due. If it is the `last`, there is no time to crown a leader first."""
        leader = self.archive.leader()
        if leader is None:
            return self._first_leader(last)
        if last and self.fruitless >= FRUITLESS:
            return None
        confirmation = self.archive.latest(leader, "confirm")
        moved = confirmation and confirmation.machine != self.store.get("machine")
        if moved and (leader.id, "confirm") not in self.spoiled:
            log.info(f"The card or the libraries differ from before, so {leader.id} is timed again.")
            return Duty(leader, "confirm")
        unmet = """
            WHERE status = 'ok' AND score < ?2 AND NOT EXISTS (
                SELECT 1 FROM evaluations WHERE mode = 'confirm' AND status != 'infra_error'
                AND (candidate = id AND rival = ?1 OR candidate = ?1 AND rival = id))
            ORDER BY score LIMIT ?3"""
        bar = self._best_score(leader) * (1 - self.margin)
        for candidate in self.store.select(Candidate, unmet, leader.id, bar, len(self.spoiled) + 1):
            if (candidate.id, "confirm") not in self.spoiled:
                return Duty(candidate, "confirm", leader)
        return None

    def _best_score(self, leader: Candidate) -> float:
        """Of its confirmations here. One that a busy moment slowed would make every program a challenger."""
        machine = self.archive.machine
        assert leader.score and machine and machine.baseline_us
        fastest_us = self.store.value(
            """
            SELECT min(json_extract(result_json, iif(candidate = ?1, '$.time_us', '$.comparison.rival_us')))
            FROM evaluations WHERE mode = 'confirm' AND machine = ?2 AND ?1 IN (candidate, rival)""",
            *(leader.id, self.store.get("machine")),
        )
        return min(leader.score, float(fastest_us or math.inf) / machine.baseline_us)

    def _first_leader(self, last: bool) -> Duty | None:
        """The first in the queue's order that is right, so that no lucky screening picks the leader."""
        clause = "status = 'ok' ORDER BY score" if last else "status IN ('ok', 'queued') ORDER BY number"
        for candidate in self.store.select(Candidate, f"WHERE {clause} LIMIT ?", len(self.spoiled) + 1):
            if (candidate.id, "confirm") not in self.spoiled:
                return Duty(candidate, "confirm") if candidate.status == "ok" else None
        return None

    def inspection(self, mode: Mode) -> Duty | None:
        """`sanitize` or `profile`, if the leader has not had it."""
        leader = self.archive.leader() if self.on_card else None
        if leader is None or (leader.id, mode) in self.spoiled or self.archive.latest(leader, mode):
            return None
        return Duty(leader, mode)

    def record(self, duty: Duty, result: Result) -> bool:
        """True if it gave a new leader."""
        candidate, comparison = duty.candidate, result.comparison
        if duty.mode == "profile" and result.status in FAILURES:
            result = Result("ok", warnings=[f"ncu: {result.reason}"])
        promoted = self.archive.record(candidate, duty.mode, result, duty.rival)
        if duty.rival and result.status == "ok":
            self.fruitless = 0 if promoted else self.fruitless + 1
        if result.status == "infra_error":
            self.spoiled.add((candidate.id, duty.mode))
        if duty.rival and comparison and comparison.verdict == "rival_failed":
            log.warning(f"{duty.rival.id} led, but has failed since: {comparison.rival_reason}")
        if promoted:
            time = microseconds(result.time_us, result.error_us)
            speedup = f"{result.speedup:.3f}x {self.archive.brief.baseline_name}"
            log.info(f"Best: {candidate.id} at {time}, {speedup} ({candidate.origin}: {candidate.note})")
        elif result.status != "ok" and (duty.mode != "screen" or candidate.origin == "seed"):
            what = (
                f"The seed {candidate.note}" if duty.mode == "screen" else f"On a second look, {candidate.id}"
            )
            log.warning(f"{what} is {result.status}: {result.reason}")
        else:
            log.debug(
                f"{duty.mode} {candidate.id}: {result.status}, {result.reason or f'{result.time_us} µs'}"
            )
        return promoted
