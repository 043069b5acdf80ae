"""The queries on structures: their knob variants, the islands that they live on, and which to tune."""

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


def residents(store: Store, island: int | None) -> list[Structure]:
    """Of one island, or of all. Fastest first."""
    if island is None:
        return store.select(Structure, "WHERE id IN (SELECT structure FROM residents) ORDER BY score")
    return store.select(Structure, "JOIN residents ON structure = id WHERE island = ? ORDER BY score", island)


def settle(store: Store, structure: str, cell: str, island: int, depth: int) -> None:
    """Add it to an island, and evict all but the `depth` fastest of its cell there."""
    store.execute("INSERT OR IGNORE INTO residents VALUES (?, ?)", island, structure)
    neighbours = [other for other in residents(store, island) if other.cell == cell]
    for evicted in neighbours[depth:]:
        store.execute("DELETE FROM residents WHERE island = ? AND structure = ?", island, evicted.id)


def remove(store: Store, structure: str) -> None:
    store.execute("DELETE FROM structures WHERE id = ?", structure)
