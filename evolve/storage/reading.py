"""The queries behind the commands that only read, the progress panel and the report."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import stored
from .records import Candidate, Evaluation
from .store import Store

# A rejected candidate may have a score.
BY_RANK = "ORDER BY CASE status WHEN 'ok' THEN score END NULLS LAST, number"
CONFIRMED = "SELECT candidate FROM evaluations WHERE mode = 'confirm' AND status = 'ok'"


class Request(NamedTuple):
    """A ticket without its prompt and reply."""

    operator: str
    model: str | None
    tokens: int
    cost: float | None
    others: str


@contextlib.contextmanager
def snapshot(store: Store) -> Iterator[None]:
    """All reads in here see one state of the run. A running search waits meanwhile, so keep it short."""
    store.rows("BEGIN")
    try:
        yield
    finally:
        store.rows("ROLLBACK")


def ranked(store: Store) -> list[Candidate]:
    return store.select(Candidate, BY_RANK)


def matching(
    store: Store, statuses: Sequence[str], origins: Sequence[str], limit: int | None
) -> tuple[list[Candidate], int]:
    """The first `limit` matches by rank, and how many match in all. "confirmed" counts as a status."""
    where = f"""
        WHERE (status IN (SELECT value FROM json_each(?)) OR ? AND status = 'ok' AND id IN ({CONFIRMED}))
        AND origin IN (SELECT value FROM json_each(?))"""
    values = json.dumps(statuses), "confirmed" in statuses, json.dumps(origins)
    chosen = store.select(Candidate, f"{where} {BY_RANK} LIMIT ?", *values, min(limit or -1, sys.maxsize))
    return chosen, store.value(f"SELECT count(*) FROM candidates {where}", *values)


def ranks(store: Store) -> dict[str, int]:
    rows = store.rows("SELECT id FROM candidates WHERE status = 'ok' ORDER BY score, number")
    return {id: rank for rank, (id,) in enumerate(rows, 1)}


def origins(store: Store) -> list[str]:
    """The built-in origins, then any others in this run, in the order in which they first appear."""
    rows = store.rows("SELECT origin FROM candidates GROUP BY origin ORDER BY min(number)")
    return list(dict.fromkeys(["seed", "tuner", "llm", "agent", *(origin for (origin,) in rows)]))


def best_seed(store: Store) -> Candidate | None:
    return store.first(Candidate, "WHERE origin = 'seed' AND status = 'ok' ORDER BY score")


def latest_promotions(store: Store, count: int) -> list[Candidate]:
    clause = "JOIN evaluations ON candidate = id WHERE promoted ORDER BY evaluations.number DESC LIMIT ?"
    return store.select(Candidate, clause, count)


def evaluations(store: Store) -> list[Evaluation]:
    return store.select(Evaluation, "ORDER BY number")


def evaluations_of(store: Store, candidate: Candidate) -> list[Evaluation]:
    return store.select(Evaluation, "WHERE candidate = ? ORDER BY number", candidate.id)


def count_screenings(store: Store) -> int:
    return int(store.value("SELECT count(*) FROM evaluations WHERE mode = 'screen'"))


def confirmations(store: Store) -> list[Evaluation]:
    return store.select(Evaluation, "WHERE mode = 'confirm' ORDER BY number")


def machine_numbers(store: Store) -> list[int]:
    return [number for (number,) in store.rows("SELECT number FROM machines")]


def timing_machines(store: Store) -> dict[str, int]:
    """For each candidate, the number of the machine that timed it last."""
    query = """
        SELECT candidate, machine FROM evaluations
        WHERE mode IN ('screen', 'confirm') AND status != 'infra_error' ORDER BY number"""
    return dict(store.rows(query))


def requests(store: Store) -> dict[str, Request]:
    rows = store.rows("SELECT id, operator, model, input_tokens + output_tokens, cost, others FROM tickets")
    return {id: Request(*rest) for id, *rest in rows}


def spending(store: Store) -> stored.Spending:
    return stored.Spending.load(store.get("spending", ()), stored.Spending)


def assembly(store: Store, candidate: Candidate) -> list[dict[str, str]]:
    """The PTX and cubin of each of its modules, which are stored when it is confirmed."""
    stored = store.value("SELECT modules_json FROM assemblies WHERE candidate = ?", candidate.id)
    return list(json.loads(stored or "[]"))
