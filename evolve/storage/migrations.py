"""Upgrades an older archive. To change the format, add a step and edit `schema.sql`."""

import sqlite3

STEPS = {  # By the format that each one leads to, in order.
    2: [  # Only a candidate that is ok has a score, and so only such a one can be its structure's best.
        "UPDATE candidates SET score = NULL WHERE status != 'ok' AND score IS NOT NULL",
        """DELETE FROM structures WHERE NOT EXISTS (
            SELECT 1 FROM candidates WHERE structure = structures.id AND status = 'ok')""",
        """UPDATE structures SET (best, score) = (
            SELECT id, score FROM candidates WHERE structure = structures.id AND status = 'ok' ORDER BY score)
            WHERE (SELECT status FROM candidates WHERE id = best) != 'ok'""",
    ],
}
FORMAT = max(STEPS)


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection) -> None:
    """Take all the steps that it lacks, or none."""
    db.execute("PRAGMA foreign_keys = ON")
    with db:
        db.execute("BEGIN IMMEDIATE")
        for number in range(format_of(db) + 1, FORMAT + 1):
            for statement in (*STEPS[number], f"PRAGMA user_version = {number}"):
                db.execute(statement)


def upgraded_copy(db: sqlite3.Connection) -> sqlite3.Connection:
    """A temporary copy for reading, so that to look at an older run does not change it."""
    db.backup(copy := sqlite3.connect("", isolation_level=None))
    upgrade(copy)
    copy.execute("PRAGMA query_only = ON")
    return copy
