"""The queries on ideas: which are still in play, how fast each is, and what has been spent on it."""

from .records import Candidate
from .store import Store


def in_play(store: Store, limit: int) -> list[Candidate]:
    """The fastest candidate of each idea that has one of the fastest structures or of the latest replies."""
    clause = """WHERE number IN (
        SELECT (SELECT number FROM candidates WHERE idea = named.idea AND score IS NOT NULL ORDER BY score)
        FROM (
            SELECT idea FROM candidates WHERE id IN (SELECT best FROM structures ORDER BY score LIMIT ?1)
            UNION SELECT idea FROM candidates WHERE ticket IN (
                SELECT id FROM tickets ORDER BY number DESC LIMIT ?1)) AS named)"""
    return store.select(Candidate, f"{clause} ORDER BY score, number", limit)


def prompts_from(store: Store, idea: int, max_score: float | None, limit: int) -> int:
    """The prompts, open ones too, whose parent was of this idea and this fast, or with None not yet timed."""
    speed = "parent_score IS ?2" if max_score is None else "parent_score <= ?2"
    found = f"SELECT 1 FROM tickets WHERE idea = ?1 AND {speed} AND operator != 'repair' LIMIT ?3"
    return int(store.value(f"SELECT count(*) FROM ({found})", idea, max_score, limit))


def edits_of(store: Store, idea: int, limit: int) -> int:
    found = "SELECT 1 FROM tickets INDEXED BY edits WHERE idea = ? AND operator = 'edit' LIMIT ?"
    return int(store.value(f"SELECT count(*) FROM ({found})", idea, limit))


def has_reply(store: Store, idea: int) -> bool:
    """Whether a model began this idea. If not, it is a seed's."""
    return bool(store.value("SELECT ticket IS NOT NULL FROM candidates WHERE number = ?", idea))
