"""Which kernel leads. The fastest of many screenings is partly luck, so only a confirmation promotes."""

import logging

from ..evaluator.judge import stats
from ..evaluator.protocol import Mode, Result
from ..storage import leads, other_baselines
from ..storage.records import FAILURES, Candidate
from ..support.text import against_baseline, microseconds
from .archive import Archive
from .snapshot import EvalRequest, Lead

log = logging.getLogger("evolve")


class Promotion:
    def __init__(self, archive: Archive) -> None:
        self.archive, self.store = archive, archive.store
        self.on_gpu = archive.gpu != "cpu"
        self.margin = (stats.GPU if self.on_gpu else stats.CPU).margin
        self.postponed: set[tuple[str, Mode]] = set()  # After a machine fault, until the next command.
        self.misses = 0
        self.confirmation_failed = False
        self._tried_other_baselines: set[int] = set()  # The machines on which none is due any more.

    def lead(self, past_budget: bool = False) -> Lead:
        if (leader := self.archive.leader()) is None:
            first = self._first_leader(seeds_only=past_budget and self.confirmation_failed)
            return Lead(
                any_passed=leads.best_score(self.store) is not None,
                ever_confirmed=leads.ever_promoted(self.store),
                confirmation=EvalRequest(first, "confirm") if first else None,
            )
        timed_here = self.archive.timed_on(leader) == self.archive.machine
        retiming = None if timed_here else self._request(leader, "confirm")
        challenger = None if retiming else self.challenger(leader)
        return Lead(
            leader=leader,
            time_us=leader.time_us if timed_here else None,
            any_passed=True,
            ever_confirmed=True,
            misses=self.misses,
            confirmation=EvalRequest(challenger, "confirm", leader) if challenger else retiming,
            sanitizer=self._inspection(leader, "sanitize"),
            profile=self._inspection(leader, "profile"),
            other_baselines=self._other_baselines(leader) if timed_here else None,
            new_structure=self.on_gpu and not leads.structure_was_sanitized(self.store, leader),
        )

    def challenger(self, leader: Candidate) -> Candidate | None:
        """The fastest candidate that may replace the leader, and has not been timed against it."""
        assert leader.score
        # If one slow confirmation set the bar, every candidate would be a challenger.
        bar = min(leader.score, leads.least_score_as_rival(self.store, leader))
        # After a challenger has proved to be noise, the next must pass the bar with its whole interval.
        found = leads.challengers(self.store, leader, bar * (1 - self.margin), whole_interval=self.misses > 0)
        found = found or self._cheaper_ties(leader, bar)
        return next((each for each in found if self._request(each, "confirm")), None)

    def _cheaper_ties(self, leader: Candidate, bar: float) -> list[Candidate]:
        """Those that are as fast and launch in less CPU time. Their score depends less on the host."""
        timing = self.archive.result(leader)
        if not (self.on_gpu and timing.host_us and timing.time_us):
            return []
        tied = leads.ties(self.store, leader, bar * (1 + self.margin))
        return [each for each, us in tied if stats.launches_cheaper(us, timing.host_us, timing.time_us)]

    def _first_leader(self, seeds_only: bool) -> Candidate | None:
        """The earliest that is not clearly slower than the fastest, so that luck does not pick the leader."""
        field = [each for each in leads.fastest(self.store, seeds_only) if self._request(each, "confirm")]
        if not field:
            return None
        best = field[0]
        bound = (best.score or 0) * (1 + self.margin + (best.error_us or 0) / (best.time_us or 1))
        return min((each for each in field if (each.score or 0) <= bound), key=lambda each: each.number)

    def _inspection(self, leader: Candidate, mode: Mode) -> EvalRequest | None:
        return self._request(leader, mode) if self.on_gpu and not self.archive.latest(leader, mode) else None

    def _other_baselines(self, leader: Candidate) -> EvalRequest | None:
        """Only a user's task has them. On a CPU there is no TF32, so the `torch.compile` seed is enough."""
        machine = self.store.get("machine")
        if machine in self._tried_other_baselines:
            return None
        is_known = other_baselines.load(self.store, machine) or (
            not self.on_gpu and self.archive.compiled_seed_share(machine)
        )
        if is_known or not self.archive.brief.sources:
            self._tried_other_baselines.add(machine)
            return None
        return EvalRequest(leader, "screen", with_compiled=True)

    def _request(self, candidate: Candidate, mode: Mode) -> EvalRequest | None:
        return None if (candidate.id, mode) in self.postponed else EvalRequest(candidate, mode)

    def record(self, request: EvalRequest, result: Result) -> bool:
        """Store a result, and return whether it gave a new leader."""
        if request.with_compiled and result.status not in FAILURES:
            self._tried_other_baselines.add(machine := self.store.get("machine"))
            if result.status == "ok":
                other_baselines.save(self.store, machine, result)
            return False
        if request.mode == "profile" and result.status in FAILURES:
            result = Result("ok", warnings=[f"ncu: {result.reason}"])
        promoted = self.archive.record(request.candidate, request.mode, result, request.rival)
        if result.status == "infra_error":
            self.postponed.add((request.candidate.id, request.mode))
        elif request.mode == "confirm" and result.status != "ok":
            self.confirmation_failed = True
        elif request.mode == "confirm":
            self.misses = 0 if promoted else self.misses + bool(request.rival)
        self.store.on_commit(lambda: self._announce(request, result, promoted))
        return promoted

    def _announce(self, request: EvalRequest, result: Result, promoted: bool) -> None:
        candidate, comparison = request.candidate, result.comparison
        if request.rival and comparison and comparison.verdict == "rival_failed":
            log.warning(f"{request.rival.id} led, but has failed since: {comparison.rival_reason}")
        if promoted:
            took = microseconds(result.time_us, result.error_us)
            speedup = against_baseline(self.archive.reported(candidate), self.archive.brief.baseline_name)
            log.info(f"Best: {candidate.id} at {took}, {speedup} ({candidate.caption})")
        elif result.status != "ok" and request.mode != "screen":
            log.warning(f"On a second look, {candidate.id} is {result.status}: {result.reason}")
        elif result.status != "ok" and candidate.origin == "seed":
            log.warning(f"The seed {candidate.note} is {result.status}: {result.reason}")
        else:
            outcome = result.reason or microseconds(result.time_us)
            log.debug(f"{request.mode} {candidate.id}: {result.status}, {outcome}")
