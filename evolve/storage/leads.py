"""The queries behind promotion: who could take the lead, and what the leader has been through."""

import math

from .records import Candidate, Evaluation
from .store import Store

FIELD = 50  # Challengers come from this many of the fastest screenings.


def best_score(store: Store) -> float | None:
    score: float | None = store.value("SELECT min(score) FROM candidates WHERE status = 'ok'")
    return score


def fastest(store: Store, seeds_only: bool) -> list[Candidate]:
    clause = "WHERE status = 'ok' AND (origin = 'seed' OR NOT ?) ORDER BY score LIMIT ?"
    return store.select(Candidate, clause, seeds_only, FIELD)


def challengers(store: Store, leader: Candidate, bar: float, whole_interval: bool) -> list[Candidate]:
    """Those with a score under `bar` that have not been timed against the leader, fastest first."""
    clause = """
        WHERE number IN (
            SELECT number FROM candidates WHERE status = 'ok' AND score < ? ORDER BY score LIMIT ?)
        AND score * (1 + ? * coalesce(error_us, 0) / time_us) < ? AND NOT EXISTS (
            SELECT 1 FROM evaluations WHERE mode = 'confirm' AND status != 'infra_error'
            AND (candidate = id AND rival = ? OR candidate = ? AND rival = id))
        ORDER BY score"""
    return store.select(Candidate, clause, bar, FIELD, whole_interval, bar, leader.id, leader.id)


def ties(store: Store, leader: Candidate, bar: float) -> list[tuple[Candidate, float]]:
    """The best of each structure that is under `bar` and has not met the leader, with its `host_us`."""
    clause = """
        WHERE id IN (SELECT best FROM structures WHERE score < ? ORDER BY score LIMIT ?)
        AND structure NOT IN (
            SELECT structure FROM evaluations CROSS JOIN candidates ON id IN (candidate, rival)
            WHERE mode = 'confirm' AND machine = ? AND ? IN (candidate, rival))
        ORDER BY score"""
    found = store.select(Candidate, clause, bar, FIELD, store.get("machine"), leader.id)
    launch = "SELECT min(json_extract(result_json, '$.host_us')) FROM evaluations WHERE candidate = ?"
    return [(each, store.value(launch, each.id) or math.inf) for each in found]


def least_score_as_rival(store: Store, leader: Candidate) -> float:
    """On the present GPU. It goes by each challenger's score, since the two were timed under one load."""
    query = """
        SELECT min(score * json_extract(result_json, '$.comparison.rival_us') / time_us)
        FROM evaluations CROSS JOIN candidates ON id = candidate
        WHERE mode = 'confirm' AND machine = ? AND rival = ?"""
    return float(store.value(query, store.get("machine"), leader.id) or math.inf)


def confirmation_seconds(store: Store, count: int) -> list[float]:
    latest = "WHERE mode = 'confirm' AND status = 'ok' AND machine = ? ORDER BY number DESC LIMIT ?"
    return [each.result.seconds for each in store.select(Evaluation, latest, store.get("machine"), count)]


def ever_promoted(store: Store) -> bool:
    return bool(store.value("SELECT 1 FROM evaluations WHERE promoted LIMIT 1"))


def structure_was_sanitized(store: Store, leader: Candidate) -> bool:
    """Whether some leader with the same structure has passed the sanitizer."""
    query = """
        SELECT 1 FROM evaluations AS promotion CROSS JOIN candidates ON id = promotion.candidate
        CROSS JOIN evaluations AS sanitizer ON sanitizer.candidate = id AND sanitizer.mode = 'sanitize'
        WHERE promotion.promoted AND structure = ? AND sanitizer.status = 'ok' LIMIT 1"""
    return bool(store.value(query, leader.structure))
