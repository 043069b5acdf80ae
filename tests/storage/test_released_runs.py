"""A run folder written by a release opens, whole, in every later one. Never make a fixture anew."""

import shutil

from driving import ROOT, SUM, evolve, fenced, shown

from evolve import Run


def test_format_1(warm):
    shutil.copytree(ROOT / "tests/fixtures/format-1", "runs/old")
    before = shown()
    assert [(c["origin"], c["status"]) for c in before["candidates"]] == [
        *(("seed", "ok"), ("tuner", "ok"), ("agent", "ok")),
        *(("agent", "compile_error"), ("agent", "wrong"), ("agent", "queued")),
    ]
    assert "A scripted reply with no program." in evolve("show", "--id", before["candidates"][3]["id"])
    run = Run()
    assert run.export("best.py").candidate.id == before["best"]["id"]
    assert run.tell("t5", fenced(SUM)).status == "duplicate"
    run.search(iterations=1, proposers="tuner")
    assert [candidate.status for candidate in run.candidates[5:]] == ["ok", "duplicate", "ok"]
