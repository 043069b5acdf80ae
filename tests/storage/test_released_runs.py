"""A run folder written by a release opens whole in every later one. Never make a fixture anew.

Release e39f8ed made both runs, and each `NAME.json` is what its `show --json` printed for `runs/NAME`.
"""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from driving import ROOT, SUM, evolve, fenced, shown

from evolve import Run, UsageError
from evolve.programs import features
from evolve.storage import migrations
from evolve.storage.records import Structure, Ticket

CPU, H100 = "format-1", "format-1-h100"


def copied(name):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / name, f"runs/{name}"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_disk(folder, sql):
    with contextlib.closing(sqlite3.connect(folder / "archive.sqlite")) as db, db:
        return db.execute(sql).fetchall()


def released_fields(now, then):
    """`now`, without the fields that have been added since `then`."""
    if isinstance(then, dict):
        return {key: released_fields(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [released_fields(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("name", [CPU, H100])
def test_it_opens_whole_and_exports_and_reading_changes_nothing(name):
    before = contents(folder := copied(name))
    released = json.loads((ROOT / f"tests/fixtures/{name}.json").read_text())
    for candidate in released["candidates"]:
        if candidate["status"] != "ok":
            candidate["score"] = None  # The release gave one to a rejected kernel.
    assert released_fields(shown(), released) == released
    best = released["best"]["id"]
    assert name in evolve("list") and "\n+" in evolve("diff")
    evolve("report", "-o", "report.html")
    assert best in Path("report.html").read_text()
    assert Run().export("submission.py").candidate.id == best
    assert (folder / "best.py").read_text() in Path("submission.py").read_text()
    assert contents(folder) == before


def test_a_read_only_run_opens_and_a_write_is_refused_clearly(monkeypatch):
    """Root ignores permissions, so SQLite is told to open the file as it would open a read-only one."""
    folder, connect = copied(CPU), sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, **more: connect(path.replace("=rw", "=ro"), **more))
    run = Run(folder)
    assert [(bool(c.time_us), c.score) for c in run.candidates if c.status == "rejected"] == [(True, None)]
    with pytest.raises(UsageError, match="Copy the run to where you can write"):
        run.ask()


def test_it_resumes_with_its_open_ticket_and_its_queue(warm):
    folder = copied(CPU)
    run, watcher = Run(), Run()
    *_, rejected, queued = run.candidates
    assert (rejected.status, queued.status) == ("rejected", "queued")
    (leftover := folder / f"screening-{queued.id}.json").write_text('{"status": "wrong"}')
    assert run.tell("t6", fenced(SUM)).status == "duplicate"
    run.search(iterations=1, proposers="tuner")
    assert [candidate.status for candidate in watcher.candidates[6:]] == ["ok", "duplicate", "ok"]
    assert run.candidates[-1].structure == run.candidates[0].structure and not leftover.exists()
    assert on_disk(folder, "PRAGMA user_version") == [(migrations.FORMAT,)]
    assert not on_disk(folder, f"SELECT * FROM structures WHERE id = '{rejected.structure}'")


def test_a_structure_whose_best_was_rejected_falls_back_on_the_next_best():
    folder = copied(CPU)
    on_disk(folder, "UPDATE candidates SET status = 'rejected' WHERE number = 1")
    seed, variant, *_ = (run := Run()).candidates
    structure = run._store.by_id(Structure, seed.structure)
    assert (structure.best, structure.score) == (variant.id, variant.score)


@pytest.mark.parametrize("name", [CPU, H100])
def test_its_candidates_get_their_ideas_and_its_elites_the_current_axes(name):
    archive = Run(copied(name))._archive
    for candidate in archive.candidates():
        ticket = archive.store.by_id(Ticket, candidate.ticket)
        begins = not candidate.parent or (ticket and ticket.operator in ("rewrite", "port", "crossover"))
        assert candidate.idea == (candidate.number if begins else archive.candidate(candidate.parent).idea)
    assert {len(elite.cell.split()) for elite in archive.population.elites()} == {len(features.AXES)}
    assert archive.candidate(Run().ask().parent).digest


def test_an_upgrade_that_fails_changes_nothing(monkeypatch):
    folder = copied(CPU)
    run, before = Run(), on_disk(folder, "SELECT score FROM candidates")
    monkeypatch.setitem(migrations.STEPS, 2, [*migrations.STEPS[2], "DROP TABLE missing"])
    with pytest.raises(UsageError, match="Cannot write"):
        run.ask()
    assert on_disk(folder, "SELECT score FROM candidates") == before
    assert on_disk(folder, "PRAGMA user_version") == [(1,)]


def test_an_upgraded_archive_has_the_tables_of_a_new_one(archive):
    def tables(store):
        names = store.rows("SELECT name FROM sqlite_schema")
        return {
            name: sorted(row[1:] for row in store.rows(f"PRAGMA table_info({name})")) for (name,) in names
        }

    assert tables(Run(copied(CPU))._store) == tables(archive.store)
