"""All that a report needs of a run, read at one instant, so that a search can go on meanwhile."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ..search.archive import Archive
from ..storage.records import Candidate, Evaluation
from .standings import RANKED, Standings, snapshot


class Request(NamedTuple):
    """A ticket without its text."""

    operator: str
    model: str | None
    tokens: int
    cost: float | None
    others: str


class History(Standings):
    def __init__(self, archive: Archive) -> None:
        store = archive.store
        with snapshot(archive):
            super().__init__(archive)
            self.candidates = store.select(Candidate, RANKED)
            self.evaluations = store.select(Evaluation, "ORDER BY number")
            self.elites = archive.population.elites()
            columns = "id, operator, model, input_tokens + output_tokens, cost, others"
            self.requests = {id: Request(*rest) for id, *rest in store.rows(f"SELECT {columns} FROM tickets")}
            self.line = archive.lineage(self.leader) if self.leader else []
            self.made, self.seconds = store.get("made"), store.get("clock", 0.0)
        self.by_id = {candidate.id: candidate for candidate in self.candidates}
        self.ok = [candidate for candidate in self.candidates if candidate.status == "ok"]
        self.seeds = [candidate for candidate in self.ok if candidate.origin == "seed"]
        self.evaluations_of: dict[str, list[Evaluation]] = defaultdict(list)
        for evaluation in self.evaluations:
            self.evaluations_of[evaluation.candidate].append(evaluation)
        self.screenings = [
            each.finished
            for each in self.evaluations
            if each.mode == "screen" and each.status != "infra_error"
        ]
        self.promotions = [
            each for each in self.evaluations if each.promoted and self.by_id[each.candidate].status == "ok"
        ]

    def time(self, candidate: Candidate) -> float | None:
        """On the home card: a time from another is scaled by the two baselines."""
        if candidate.status != "ok" or not (candidate.score and self.machine and self.machine.baseline_us):
            return None
        return candidate.score * self.machine.baseline_us

    def request(self, candidate: Candidate) -> Request | None:
        return self.requests.get(candidate.ticket or "")

    def maker(self, candidate: Candidate) -> str:
        """The model, where one is known, and otherwise the origin."""
        request = self.request(candidate)
        return request.model if request and request.model else candidate.origin
