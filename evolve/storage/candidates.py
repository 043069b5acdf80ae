"""The queries on candidates, their evaluations, and the machines that evaluated them."""

import functools
import json

from ..evaluator.protocol import Machine, Mode, UsageError
from ..programs.replies import clean
from . import stored
from .records import FAILURES, Candidate, Evaluation
from .store import Store

MAX_SEEDS = 16  # They come first in a run.


class CandidateQueries:
    """The part of `Archive` that is SQL."""

    store: Store

    def candidate(self, prefix: str) -> Candidate:
        start = clean(prefix).strip().lower()
        found = self.store.select(Candidate, "WHERE id >= ? AND id < ? LIMIT 6", start, start + "g")
        if start and len(found) == 1:
            return found[0]
        if start and found:
            raise UsageError(f"{prefix!r} starts several ids: {', '.join(c.id for c in found)}. Give more.")
        raise UsageError(f"{self.store.folder} has no candidate {prefix!r}. `evolve show` lists them.")

    def candidates(self, since: int = 0) -> list[Candidate]:
        """From the one with this number on, oldest first."""
        return self.store.select(Candidate, "WHERE number >= ? ORDER BY number", since)

    def first_seeds(self) -> list[Candidate]:
        return self.store.select(Candidate, "WHERE number <= ? AND origin = 'seed'", MAX_SEEDS)

    def queue(self, limit: int = -1) -> list[Candidate]:
        # A queued candidate has no score. Sorting by it lets SQLite use the index.
        return self.store.select(Candidate, "WHERE status = 'queued' ORDER BY score, number LIMIT ?", limit)

    def count_queued_without_tuner(self) -> int:
        query = "SELECT count(*) FROM candidates WHERE status = 'queued' AND origin != 'tuner'"
        return int(self.store.value(query))

    def counts(self) -> dict[str, int]:
        """Of each status, the commonest first."""
        query = "SELECT status, count(*) FROM candidates GROUP BY status ORDER BY 2 DESC"
        return dict(self.store.rows(query))

    def leader(self) -> Candidate | None:
        """The confirmed winner."""
        latest = """WHERE id = (
            SELECT candidate FROM evaluations CROSS JOIN candidates ON id = candidate
            WHERE promoted AND candidates.status = 'ok' ORDER BY evaluations.number DESC LIMIT 1)"""
        return self.store.first(Candidate, latest)

    def latest_repairable(self) -> Candidate | None:
        failed = f"INDEXED BY to_repair WHERE repairs > 0 AND status IN {FAILURES} ORDER BY number DESC"
        return self.store.first(Candidate, failed)

    def latest(self, candidate: Candidate, *modes: Mode) -> Evaluation | None:
        """Its last evaluation in one of these modes, other than an `infra_error`."""
        clause = f"WHERE candidate = ? AND mode IN ({','.join('?' * len(modes))}) AND status != 'infra_error'"
        return self.store.first(Evaluation, f"{clause} ORDER BY number DESC", candidate.id, *modes)

    def any_failed_after_screening(self, first_evaluation: int) -> bool:
        query = f"""
            SELECT 1 FROM evaluations CROSS JOIN candidates ON id IN (candidate, rival)
            WHERE evaluations.number >= ? AND mode != 'screen' AND +candidates.status IN {FAILURES} LIMIT 1"""
        return bool(self.store.value(query, first_evaluation))

    def calibration(self, number: int | None) -> Machine | None:
        """A GPU as it was first calibrated. Scores under a like load share that baseline."""
        found = self.store.value("SELECT survey FROM machines WHERE number = ?", number)
        return _parse_machine(found) if found else None

    def _machine_number(self, machine: Machine) -> int:
        """A GPU that is new, or has new library versions, is added with this calibration."""
        identity = json.dumps([machine.uuid, machine.name, machine.processors, machine.versions])
        survey = json.dumps(stored.Machine.dump(machine))
        insert = "INSERT OR IGNORE INTO machines (identity, survey) VALUES (?, ?)"
        self.store.execute(insert, identity, survey)
        return int(self.store.value("SELECT number FROM machines WHERE identity = ?", identity))

    def _twin(self, fingerprint: str, digest: str) -> Candidate | None:
        """The same program, comments aside. Those count in a rejected one, since they can break a rule."""
        same = "WHERE fingerprint = ? AND (status != 'rejected' OR digest = ?)"
        return self.store.first(Candidate, same, fingerprint, digest)

    def _save_assembly(self, candidate: Candidate, modules: list[dict[str, str]]) -> None:
        insert = "INSERT OR REPLACE INTO assemblies VALUES (?, ?)"
        self.store.execute(insert, candidate.id, json.dumps(modules))

    def _requeue_infra_errors(self) -> None:
        self.store.execute("""
            UPDATE candidates SET status = 'queued', reason = NULL, finished = NULL
            WHERE status = 'infra_error'""")


@functools.cache
def _parse_machine(text: str) -> Machine:
    return stored.Machine.load(json.loads(text), Machine)
