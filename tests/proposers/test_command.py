"""`--model-command`, with real programs in the model's place."""

import json
import os
import shlex
import signal
import sqlite3
import time
from pathlib import Path

import driving
import psutil
import pytest
from driving import SLOW, SUM, fenced, saved
from in_process import evolve, shown

from evolve import Run, UsageError
from evolve.cli import doctor
from evolve.proposers.llm import command
from evolve.proposers.llm.command import Command
from evolve.proposers.llm.faults import Declined, Refused
from evolve.settings import Settings

LINGERS = "sleep 300 & echo $! >> pids; wait"


def queued(**options):
    seed = saved("seed.py", SLOW)
    return Run.create(task="vectorsum", gpu="cpu", seed_file=seed, queue_only=True, **options)


def started(count):
    deadline = time.monotonic() + 60
    while not Path("pids").exists() or len(Path("pids").read_text().split()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return list(map(int, Path("pids").read_text().split()))


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return not psutil.wait_procs([process], 0.5)[1] or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_improves_through_a_command_which_it_never_stores(warm):
    saved("reply.md", "\ufeff" + fenced(SUM, "do not sleep").replace("\n", "\r\n"))
    line = "TOKEN=hunter2 cat > prompt.md; cat reply.md; echo chatter >&2"
    options = "--seed-file", saved("s.py", SLOW), "--hint", "$(touch injected) `touch injected`"
    output = evolve("run", "--task", "vectorsum", "--iterations", 1, "--model-command", line, *options)
    assert (shown()["best"]["origin"], shown()["best"]["note"]) == ("llm", "do not sleep"), output
    assert "$(touch injected)" in Path("prompt.md").read_text() and not Path("injected").exists()
    assert not [
        file for file in Path("runs").rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]


def test_a_folder_that_names_a_command_does_not_run_it():
    run = queued(proposers="llm")
    with sqlite3.connect(run.folder / "archive.sqlite") as db:
        settings = run._store.get("settings") | {"model_command": "touch ran"}
        db.execute("UPDATE meta SET value = ? WHERE key = 'settings'", [json.dumps(settings)])
        db.execute("UPDATE meta SET value = '[\"model_command\"]' WHERE key = 'chosen'")
    assert "--model-command" in evolve("propose", status=2) and not Path("ran").exists()


def test_a_run_in_python_remembers_its_command_and_passes_over_a_stored_model():
    run = queued(model="gpt-6.1-terra")
    saved("reply.md", fenced(SUM))
    assert [each.status for each in run.propose(1, model_command="cat reply.md", price="1,1")] == ["queued"]
    assert [each.status for each in run.propose(1)] == ["duplicate"]
    assert {row[0] for row in run._store.rows("SELECT model FROM tickets")} == {command.NAME}
    with pytest.raises(UsageError, match="stands in for --model"):
        run.propose(1, model_command="cat", model="a")


@pytest.mark.parametrize(
    ("line", "cause", "most_calls"),
    [
        ("no-such-agent -p", "no-such-agent: not found", 1),
        ("echo You have reached your limit; exit 3", "status 3: You have reached your limit", 8),
        ("true", "keep being empty", 8),
    ],
)
def test_a_command_that_keeps_failing_ends_with_its_cause(line, cause, most_calls):
    queued()
    errors = evolve("propose", "-n", 100, "--model-command", f"echo >> calls; {line}", status=2)
    assert cause in errors and "--model-command" in errors
    assert len(Path("calls").read_text()) <= most_calls


def test_a_command_that_hangs_or_floods_is_ended_with_its_children(monkeypatch):
    with pytest.raises(Declined, match="gave no reply"):
        Command(f"trap '' TERM; {LINGERS}", timeout=0.3).complete("", "x" * 1_000_000)
    assert has_ended(started(1)[0])
    monkeypatch.setattr(command, "MAX_BODY_BYTES", 1000)
    with pytest.raises(Declined, match="printed over 1,000 bytes"):
        Command("while :; do echo words; done", timeout=60).complete("", "")
    with pytest.raises(Refused, match="Permission denied"):
        Command(f"./{saved('script', 'true')}", timeout=60).complete("", "")


def test_ctrl_c_ends_every_command_and_says_how_to_go_on():
    queued()
    process = driving.start("propose", "-n", 9, "--concurrency", 3, "--model-command", LINGERS)
    pids = started(3)
    os.kill(process.pid, signal.SIGINT)
    output, errors = process.communicate(timeout=60)
    assert process.returncode == 130 and f"--model-command {shlex.quote(LINGERS)}" in output, errors
    assert len(started(3)) == 3 and all(map(has_ended, pids))


def test_doctor_tries_the_command():
    assert [*doctor._models(Settings(model_command="echo yes"))] == [
        ("ok", "model", "the model command answers")
    ]
    ((level, _, found),) = doctor._models(Settings(model_command="exit 4", model=("a", "b")))
    assert level == "FAIL" and "status 4" in found
