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
    3: [  # Candidates belong to ideas, and no longer to islands.
        "ALTER TABLE candidates RENAME COLUMN island TO idea",
        "ALTER TABLE tickets RENAME COLUMN island TO idea",
        "CREATE TEMP TABLE origins (id TEXT PRIMARY KEY, idea INTEGER)",
        "CREATE INDEX children ON candidates (parent)",
        """WITH RECURSIVE line (id, idea) AS (
            SELECT id, number FROM candidates WHERE parent IS NULL
            UNION ALL SELECT child.id, iif(operator NOT IN ('edit', 'repair'), child.number, line.idea)
            FROM line JOIN candidates AS child ON child.parent = line.id
            LEFT JOIN tickets ON tickets.id = child.ticket)
            INSERT INTO origins SELECT * FROM line""",
        "UPDATE candidates SET idea = coalesce((SELECT idea FROM origins WHERE id = candidates.id), number)",
        "UPDATE tickets SET idea = (SELECT idea FROM candidates WHERE id = tickets.parent)",
        "DROP INDEX children",
        "DROP TABLE origins",
        "DROP TABLE residents",
        "ALTER TABLE structures RENAME TO old_structures",  # SQLite drops a column only from 3.35 on.
        """CREATE TABLE structures (
            id TEXT PRIMARY KEY, best TEXT NOT NULL REFERENCES candidates (id), score REAL NOT NULL,
            cell TEXT NOT NULL, tried INTEGER NOT NULL, untried INTEGER NOT NULL, stale INTEGER NOT NULL)""",
        "INSERT INTO structures SELECT id, best, score, cell, tried, untried, stale FROM old_structures",
        "DROP TABLE old_structures",
        "CREATE INDEX tunable ON structures (score) WHERE untried > 0",
        "CREATE INDEX untuned ON structures (tried, score) WHERE untried > 0",
        "CREATE INDEX by_cell ON structures (cell, score)",
        "CREATE INDEX by_score ON structures (score)",
        "CREATE INDEX by_idea ON candidates (idea, score)",
        "CREATE INDEX by_parent ON tickets (parent)",
        "CREATE INDEX prompts ON tickets (idea, parent_score)",
        "CREATE INDEX edits ON tickets (idea) WHERE operator = 'edit'",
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
