"""The queries on candidates, their evaluations, and the machines that evaluated them."""

from __future__ import annotations

import functools
import json

from ..evaluator.protocol import Machine, Mode
from . import stored
from .records import FAILURES, Candidate, Evaluation
from .store import Store

MAX_SEEDS = 16  # They come first in a run.


def with_prefix(store: Store, prefix: str) -> list[Candidate]:
    return store.select(Candidate, "WHERE id >= ? AND id < ? LIMIT 6", prefix, prefix + "g")


def since(store: Store, number: int) -> list[Candidate]:
    return store.select(Candidate, "WHERE number >= ? ORDER BY number", number)


def first_seeds(store: Store) -> list[Candidate]:
    return store.select(Candidate, "WHERE number <= ? AND origin = 'seed'", MAX_SEEDS)


def queue(store: Store, limit: int) -> list[Candidate]:
    # A queued candidate has no score. Sorting by it lets SQLite use the index.
    return store.select(Candidate, "WHERE status = 'queued' ORDER BY score, number LIMIT ?", limit)


def count_queued(store: Store, with_tuner: bool = True) -> int:
    query = "SELECT count(*) FROM candidates WHERE status = 'queued' AND (? OR origin != 'tuner')"
    return int(store.value(query, with_tuner))


def count_by_status(store: Store) -> dict[str, int]:
    return dict(store.rows("SELECT status, count(*) FROM candidates GROUP BY status ORDER BY 2 DESC"))


def requeue_infra_errors(store: Store) -> None:
    store.execute(
        "UPDATE candidates SET status = 'queued', reason = NULL, finished = NULL WHERE status = 'infra_error'"
    )


def leader(store: Store) -> Candidate | None:
    latest = """WHERE id = (
        SELECT candidate FROM evaluations CROSS JOIN candidates ON id = candidate
        WHERE promoted AND candidates.status = 'ok' ORDER BY evaluations.number DESC LIMIT 1)"""
    return store.first(Candidate, latest)


def twin(store: Store, fingerprint: str, digest: str) -> Candidate | None:
    """The same program, comments aside. Those count in a rejected one, since a comment can break a rule."""
    same = "WHERE fingerprint = ? AND (status != 'rejected' OR digest = ?)"
    return store.first(Candidate, same, fingerprint, digest)


def latest_repairable(store: Store) -> Candidate | None:
    failed = f"INDEXED BY to_repair WHERE repairs > 0 AND status IN {FAILURES} ORDER BY number DESC"
    return store.first(Candidate, failed)


def latest_evaluation(store: Store, candidate: Candidate, modes: tuple[Mode, ...]) -> Evaluation | None:
    clause = f"WHERE candidate = ? AND mode IN ({', '.join('?' * len(modes))}) AND status != 'infra_error'"
    return store.first(Evaluation, f"{clause} ORDER BY number DESC", candidate.id, *modes)


def any_failed_after_screening(store: Store, first_evaluation: int) -> bool:
    query = f"""
        SELECT 1 FROM evaluations CROSS JOIN candidates ON id IN (candidate, rival)
        WHERE evaluations.number >= ? AND mode != 'screen' AND +candidates.status IN {FAILURES} LIMIT 1"""
    return bool(store.value(query, first_evaluation))


def save_assembly(store: Store, candidate: Candidate, modules: list[dict[str, str]]) -> None:
    store.execute("INSERT OR REPLACE INTO assemblies VALUES (?, ?)", candidate.id, json.dumps(modules))


def machine(store: Store, number: int | None) -> Machine | None:
    found = store.value("SELECT survey FROM machines WHERE number = ?", number)
    return _parse_machine(found) if found else None


@functools.cache
def _parse_machine(text: str) -> Machine:
    return stored.Machine.load(json.loads(text), Machine)


def machine_number(store: Store, machine: Machine) -> int:
    """A GPU that is new, or has new library versions, is added with this calibration."""
    identity = json.dumps([machine.uuid, machine.name, machine.processors, machine.versions])
    calibration = json.dumps(stored.Machine.dump(machine))
    store.execute("INSERT OR IGNORE INTO machines (identity, survey) VALUES (?, ?)", identity, calibration)
    return int(store.value("SELECT number FROM machines WHERE identity = ?", identity))
