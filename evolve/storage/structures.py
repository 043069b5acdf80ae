"""The queries on structures: their knob variants, the fastest of each kind, and which to tune."""

from .records import Candidate, Structure
from .store import Store

Trial = tuple[int, str, str, float | None]  # A variant's number, knobs as JSON, status and score.


def fastest_variants(store: Store, structure: str | None, limit: int) -> list[Candidate]:
    clause = "WHERE structure = ? AND score IS NOT NULL ORDER BY score LIMIT ?"
    return store.select(Candidate, clause, structure, limit)


def count_variants(store: Store, structure: str, after: int = 0) -> int:
    query = "SELECT count(*) FROM candidates WHERE structure = ? AND number > ?"
    return int(store.value(query, structure, after))


def first_variants(store: Store) -> list[Candidate]:
    """One of each structure that has not failed."""
    first = "SELECT min(number) FROM candidates WHERE status IN ('ok', 'queued', 'infra_error')"
    return store.select(Candidate, f"WHERE number IN ({first} GROUP BY structure)")


def trials(store: Store, structure: str, since: int) -> list[Trial]:
    query = "SELECT number, knobs_json, status, score FROM candidates WHERE structure = ? AND number >= ?"
    return store.rows(f"{query} ORDER BY number", structure, since)


def tunable(store: Store, limit: int) -> list[Structure]:
    return store.select(Structure, "WHERE untried > 0 ORDER BY score LIMIT ?", limit)


def least_tuned(store: Store, max_tried: int, max_score: float) -> Structure | None:
    clause = f"INDEXED BY untuned WHERE untried > 0 AND tried IN {tuple(range(max_tried + 1))} AND score < ?"
    return store.first(Structure, f"{clause} ORDER BY tried, score", max_score)


def fastest_in_cells(store: Store) -> list[Structure]:
    """One for each cell, fastest first. It steps from cell to cell, so a long run does not slow it."""
    clause = """WHERE id IN (
        WITH RECURSIVE cells (name) AS (
            SELECT min(cell) FROM structures
            UNION ALL SELECT (SELECT min(cell) FROM structures WHERE cell > name) FROM cells
            WHERE name IS NOT NULL)
        SELECT (SELECT id FROM structures WHERE cell = name ORDER BY score) FROM cells)"""
    return store.select(Structure, f"{clause} ORDER BY +score")


def remove(store: Store, structure: str) -> None:
    store.execute("DELETE FROM structures WHERE id = ?", structure)
