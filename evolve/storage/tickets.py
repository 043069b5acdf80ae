"""The queries on what came of earlier prompts. A time counts only while the kernel that took it is ok."""

from typing import Any

from .records import FAILURES
from .store import Store

OUTCOMES = """
    SELECT child.number, child.id AS child_id, tickets.number AS ticket, model,
        child.note, child.status, child.reason,
        iif(child.status = 'ok', structures.score, NULL) AS tuned_score, coalesce(tried, 1) AS settings,
        iif(parent.status = 'ok', parent_score, NULL) AS parent_score
    FROM candidates AS child JOIN tickets ON tickets.id = child.ticket
    JOIN candidates AS parent ON parent.id = tickets.parent
    LEFT JOIN structures ON structures.id = child.structure"""
REPAIRED = f"""status IN {FAILURES} AND EXISTS (
    SELECT 1 FROM tickets AS repair CROSS JOIN candidates AS fix ON fix.ticket = repair.id
    WHERE repair.parent = child_id AND operator = 'repair' AND fix.fingerprint IS NOT NULL)"""


def history(store: Store, baseline_us: float | None, latest: int, fastest: int) -> list[Any]:
    """The latest ideas and those behind the fastest structures, oldest first, as rows for `Attempt`.

    Each starts with its candidate's id. A repaired failure is left out, since its repair stands for it.
    """
    query = f"""
        SELECT child_id, status, reason, tuned_score * ?1, parent_score * ?1, settings FROM ({OUTCOMES})
        WHERE note != '' AND status != 'duplicate' AND NOT ({REPAIRED}) AND number IN (
            SELECT number FROM (
                SELECT candidates.number FROM tickets CROSS JOIN candidates ON ticket = tickets.id
                WHERE digest IS NOT NULL ORDER BY tickets.number DESC LIMIT ?2)
            UNION SELECT (SELECT min(number) FROM candidates WHERE structure = fastest.id) FROM (
                SELECT id FROM structures ORDER BY score LIMIT ?3) AS fastest)
        ORDER BY number"""
    return store.rows(query, baseline_us, latest, fastest)


def failures(store: Store, latest: int) -> list[Any]:
    """The idea, status and reason of the latest programs that a model wrote and the judge refused."""
    query = f"""
        SELECT note, status, coalesce(reason, '') FROM (SELECT *, id AS child_id FROM candidates)
        WHERE ticket IS NOT NULL AND digest IS NOT NULL AND note != '' AND status IN {FAILURES}
        AND NOT ({REPAIRED})
        ORDER BY number DESC LIMIT ?"""
    return store.rows(query, latest)


def outcomes(store: Store, latest: int) -> list[tuple[str, str, float | None]]:
    """For each of the latest tickets: its model, and its child's status and score over the parent's."""
    query = f"""
        SELECT model, status, tuned_score / parent_score FROM ({OUTCOMES})
        WHERE ticket IN (SELECT number FROM tickets ORDER BY number DESC LIMIT ?)"""
    return store.rows(query, latest)
