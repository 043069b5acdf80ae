"""Which jobs a run needs beyond screening: a challenger's second look, and the leader's inspection."""

from __future__ import annotations

import logging
import math
from dataclasses import asdict, dataclass, field

from ..evaluator.judge import stats
from ..evaluator.protocol import Job, Mode, Result
from ..settings import Settings
from ..storage.records import FAILURES, Candidate
from ..support.text import microseconds
from .archive import Archive

FRUITLESS = 3  # Challengers come best first, so past so many the rest are noise too.
FIELD = 50  # The fastest screenings, from which challengers come.
SCREENING = "screening-"
RIGHT = "WHERE status = 'ok'"
# Once a challenger has proved to be noise, the next must pass the bar with its whole interval.
UNMET = """
    WHERE number IN (SELECT number FROM candidates WHERE status = 'ok' AND score < ?2 ORDER BY score LIMIT ?4)
    AND score * (1 + ?3 * coalesce(error_us, 0) / time_us) < ?2 AND NOT EXISTS (
        SELECT 1 FROM evaluations WHERE mode = 'confirm' AND status != 'infra_error'
        AND (candidate = id AND rival = ?1 OR candidate = ?1 AND rival = id))
    ORDER BY score"""
log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Duty:
    candidate: Candidate
    mode: Mode
    rival: Candidate | None = None
    since: float = field(default=0.0, compare=False)  # When it was submitted.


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
        """The confirmation that is due. Among the `last`, only so many may be fruitless."""
        leader = self.archive.leader()
        if leader is None:
            return self._first_leader()
        if retiming := self.retiming():
            return retiming
        if last and self.fruitless >= FRUITLESS:
            return None
        bar, doubt = self._best_score(leader) * (1 - self.margin), self.fruitless > 0
        challenger = self._unspoiled(self.store.select(Candidate, UNMET, leader.id, bar, doubt, FIELD))
        return Duty(challenger, "confirm", leader) if challenger else None

    def retiming(self) -> Duty | None:
        """The leader's, if it was confirmed on another card than the home, or with other libraries."""
        leader = self.archive.leader()
        if leader and self.archive.timed_on(leader) != self.archive.machine and self._unspoiled([leader]):
            return Duty(leader, "confirm")
        return None

    def _unspoiled(self, candidates: list[Candidate]) -> Candidate | None:
        return next((each for each in candidates if (each.id, "confirm") not in self.spoiled), None)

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

    def _first_leader(self) -> Duty | None:
        """The earliest that is not clearly slower than the fastest, so that luck does not pick the leader."""
        limit = len(self.spoiled) + 1
        fastest = self._unspoiled(self.store.select(Candidate, f"{RIGHT} ORDER BY score LIMIT ?", limit))
        if not (fastest and fastest.score and fastest.time_us):
            return None
        bound = fastest.score * (1 + self.margin + (fastest.error_us or 0) / fastest.time_us)
        near = self.store.select(Candidate, f"{RIGHT} AND score <= ? ORDER BY number LIMIT ?", bound, limit)
        return Duty(self._unspoiled(near) or fastest, "confirm")

    def inspection(self, mode: Mode) -> Duty | None:
        """`sanitize` or `profile`, if the leader has not had it."""
        leader = self.archive.leader() if self.on_card else None
        if leader is None or (leader.id, mode) in self.spoiled or self.archive.latest(leader, mode):
            return None
        return Duty(leader, mode)

    def stash(self, duty: Duty, result: Result) -> None:
        """A screening's result that is to be recorded with others. If we are killed first, `recover` does."""
        self.store.stash(SCREENING + duty.candidate.id, asdict(result))

    def recover(self) -> None:
        with self.store.batch():
            for id, fields in self.store.stashed(SCREENING).items():
                if candidate := self.store.first(Candidate, "WHERE id = ? AND status = 'queued'", id):
                    self.record(Duty(candidate, "screen"), Result.from_json(fields))
                self.store.unstash(SCREENING + id)

    def record(self, duty: Duty, result: Result) -> bool:
        """True if it gave a new leader."""
        candidate = duty.candidate
        if duty.mode == "profile" and result.status in FAILURES:
            result = Result("ok", warnings=[f"ncu: {result.reason}"])
        promoted = self.archive.record(candidate, duty.mode, result, duty.rival)
        if duty.rival and result.status == "ok":
            self.fruitless = 0 if promoted else self.fruitless + 1
        if result.status == "infra_error":
            self.spoiled.add((candidate.id, duty.mode))
        if duty.mode == "screen":
            self.store.unstash(SCREENING + candidate.id)
        self.store.on_commit(lambda: self._announce(duty, result, promoted))
        return promoted

    def _announce(self, duty: Duty, result: Result, promoted: bool) -> None:
        candidate, comparison = duty.candidate, result.comparison
        if duty.rival and comparison and comparison.verdict == "rival_failed":
            log.warning(f"{duty.rival.id} led, but has failed since: {comparison.rival_reason}")
        if promoted:
            took = microseconds(result.time_us, result.error_us)
            speedup = f"{result.speedup:.3f}x {self.archive.brief.baseline_name}"
            log.info(f"Best: {candidate.id} at {took}, {speedup} ({candidate.caption})")
        elif result.status != "ok" and (duty.mode != "screen" or candidate.origin == "seed"):
            what = (
                f"The seed {candidate.note}" if duty.mode == "screen" else f"On a second look, {candidate.id}"
            )
            log.warning(f"{what} is {result.status}: {result.reason}")
        else:
            log.debug(
                f"{duty.mode} {candidate.id}: {result.status}, {result.reason or f'{result.time_us} µs'}"
            )
