"""All that a report needs of a run, read at one instant, so that a search can go on meanwhile."""

from collections import defaultdict

from ..search.archive import Archive
from ..storage import reading
from ..storage.records import Candidate, Evaluation
from .standings import Standings


class History(Standings):
    def __init__(self, archive: Archive) -> None:
        store = archive.store
        with reading.snapshot(store):
            super().__init__(archive)
            self.candidates, self.evaluations = reading.ranked(store), reading.evaluations(store)
            self.elites, self.requests = archive.population.elites(), reading.requests(store)
            self.best_lineage = archive.lineage(self.leader) if self.leader else []
            self.made, self.seconds = store.get("made"), store.get("clock", 0.0)
        self.by_id = {candidate.id: candidate for candidate in self.candidates}
        self.ok = [candidate for candidate in self.candidates if candidate.status == "ok"]
        self.seeds = [candidate for candidate in self.ok if candidate.origin == "seed"]
        self.evaluations_of: dict[str, list[Evaluation]] = defaultdict(list)
        for evaluation in self.evaluations:
            self.evaluations_of[evaluation.candidate].append(evaluation)
        judged = [each for each in self.evaluations if each.status != "infra_error"]
        self.screenings = [each.finished for each in judged if each.mode == "screen"]
        self.promotions = [e for e in judged if e.promoted and self.by_id[e.candidate].status == "ok"]

    def time(self, candidate: Candidate) -> float | None:
        """Its time on the run's main GPU. A time from another GPU is scaled by the ratio of the baselines."""
        if candidate.status != "ok" or not (candidate.score and self.machine and self.machine.baseline_us):
            return None
        return candidate.score * self.machine.baseline_us

    def request(self, candidate: Candidate) -> reading.Request | None:
        return self.requests.get(candidate.ticket or "")

    def maker(self, candidate: Candidate) -> str:
        """The model, where one is known, and otherwise the origin."""
        request = self.request(candidate)
        return request.model if request and request.model else candidate.origin
