"""Whole runs on the CPU: limits, faults, and the steps of an agent."""

import json
import re
import signal
import time
from pathlib import Path

import driving
import psutil
import pytest
from driving import SLOW, SLOWER_WITH_K, SUM, WRONG, fenced, on_terminal, saved, start
from in_process import evolve, shown

from evolve import Run, UsageError
from evolve.storage import folders

CPU = ("--task", "vectorsum", "--gpu", "cpu")
TUNABLE = SLOW.replace("WAIT = 0.02", "WAIT = 0.02  # knob: 0, 0.02")
ENDLESS = SLOWER_WITH_K + "K = 0  # knob: " + ", ".join(map(str, range(999))) + "\n"


def made(*sources, **options):
    files = [saved(f"seed{n}.py", source) for n, source in enumerate(sources)]
    return Run.create(task="vectorsum", gpu="cpu", seed_file=files, **options)


def test_the_main_job_with_no_key_and_no_gpu():
    output = driving.evolve("run", "--task", "vectorsum", "--iterations", "3", CUDA_VISIBLE_DEVICES="")
    for words in (
        "No GPU was found",
        "the tuner searches alone",
        "Best on the CPU",
        "torch.sum",
        "evolve export",
    ):
        assert words in output
    run = shown()
    assert [c["origin"] for c in run["candidates"]] == ["seed"] * 2 + ["tuner"] * 3
    assert (run["gpu"], run["best"]["status"], run["best"]["reason"]) == ("cpu", "ok", None)
    assert "no leaderboard" in evolve("export", "-o", "out/my kernel.py")
    folder = Path("runs", run["name"])
    assert Path("out/my kernel.py").read_text() == Path(run["best"]["path"]).read_text()
    assert (folder / "best.py").read_text() == Path(run["best"]["path"]).read_text()
    assert run["best"]["id"] in (folder / "run.log").read_text()


def test_failures_are_recorded_and_the_run_goes_on_until_nothing_is_left(warm):
    crashes, hangs = "import os\nos.abort()\n", "while True:\n    pass\n"
    run = made(WRONG, "def (", crashes, hangs, TUNABLE, timeout=3)
    assert "nothing left" in run.search()
    assert [c.status for c in run.candidates] == ["wrong", "compile_error", "crashed", "timeout", "ok", "ok"]
    assert (run.best.origin, run.best.knobs, run.best.parent) == ("tuner", {"WAIT": 0}, run.candidates[4].id)


def test_a_run_with_no_correct_kernel_has_status_1_and_nothing_to_export(warm):
    assert "No kernel was confirmed" in evolve("run", *CPU, "--seed-file", saved("w.py", WRONG), status=1)
    assert "no confirmed kernel" in evolve("export", status=2)
    assert "is wrong" in evolve("export", "--id", shown()["candidates"][0]["id"], status=2)


def test_limits(warm):
    run = made(WRONG, ENDLESS)
    assert "budget" in run.search(budget=0.01) and run.best
    assert "--target" in run.search(target=1e6, budget="5m") and run.best
    before = len(run.candidates)
    assert "--patience" in run.search(patience=2) and len(run.candidates) == before + 2
    assert "budget" in run.search(budget="2s") and len(run.candidates) < before + 20


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_no_process_and_resumes(warm, stop, request):
    process = start("run", *CPU, "--name", "long", "--seed-file", saved("s.py", ENDLESS))
    request.addfinalizer(process.kill)
    assert any(line.startswith("Best:") for line in process.stdout)
    assert "Another evolve" in evolve("resume", status=2)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(stop)
    output, errors = process.communicate(timeout=60)
    if stop != signal.SIGKILL:
        assert (process.returncode, errors) == (130, "") and "evolve resume runs/long" in output
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert children and not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    Path("runs/long").rename("moved")
    run = Run("moved")
    before = [candidate.id for candidate in run.candidates]
    run.search(iterations=1)
    assert [c.id for c in run.candidates][:-1] == before and {c.status for c in run.candidates} == {"ok"}


def test_an_agent_asks_and_tells(warm):
    made(SLOW).search(iterations=0)
    first, second = json.loads(evolve("ask", "--json")), evolve("ask")
    assert SLOW in first["prompt"] and second.endswith("Ticket: t2\n")
    assert "compile_error" in evolve("tell", "--ticket", "t2", "--reply", saved("r.md", "Hm."), status=1)
    assert "the new best" in evolve(
        "tell", "--ticket", first["ticket"], "--reply", saved("r.md", fenced(SUM))
    )
    assert "is used" in evolve("tell", "--ticket", first["ticket"], "--reply", "r.md", status=2)
    assert shown()["best"]["origin"] == "agent"


def test_a_reply_that_states_no_idea_is_logged_by_its_origin_alone(warm):
    made(SLOW).search(iterations=0)
    evolve("ask")
    evolve("tell", "--ticket", "t1", "--reply", saved("r.md", f"```\n{SUM}```"))
    assert "(agent)\n" in Path("runs", shown()["name"], "run.log").read_text()


def test_tell_waits_its_turn_behind_another_process(warm):
    run = made(SUM)
    ticket = run.ask()
    with folders.evaluating(run.folder):
        telling = start("tell", "--ticket", ticket.id, "--reply", saved("r.md", fenced(WRONG)))
        while len(run.candidates) < 2 and telling.poll() is None:
            time.sleep(0.05)
        assert run.candidates[1].status == "queued"
    assert "is wrong" in telling.communicate(timeout=120)[0] and telling.returncode == 1


def test_a_kernel_that_was_only_screened_is_confirmed_before_it_is_exported(warm):
    gappy = SLOW.replace(".sum()", ".sum() * (len(data[0]) != 3_276_800)")  # Only a confirmation times that.
    run = made(SUM, SLOW, gappy)
    run.search(iterations=0)
    best, slow, flawed = run.candidates
    run.export("slow.py", slow.id[:5])
    assert Path("slow.py").read_text() == SLOW and run.best.id == best.id
    assert flawed.status == "ok"
    with pytest.raises(UsageError, match="is wrong"):
        run.export("flawed.py", flawed.id)


def test_check():
    verdict = json.loads(
        evolve("check", saved("a.py", SUM), *CPU, "--against", saved("b.py", SLOW), "--json")
    )
    assert (verdict["status"], verdict["reason"], verdict["comparison"]["verdict"]) == ("ok", None, "faster")
    assert verdict["speedup"] == pytest.approx(verdict["baseline_us"] / verdict["time_us"])
    output = evolve("check", saved("c.py", "raise ValueError('\\x1b[2J')"), *CPU, status=1)
    assert output.startswith("compile_error") and "\x1b" not in output


def test_a_kernel_that_hangs_does_not_hold_up_the_end_of_the_budget():
    seeds = ["--seed-file", saved("a.py", SUM), "--seed-file", saved("b.py", "while True:\n    pass\n")]
    driving.evolve("run", *CPU, *seeds, "--budget", "15s", "--timeout", "1h")
    assert shown()["candidates"][1]["status"] == "queued"


def test_on_a_terminal_a_run_has_a_live_panel_in_which_names_stay_text():
    seed = saved("[red]x\x1b[2J.py", SLOWER_WITH_K + "K = 0  # knob: 0, 1\n")
    output = on_terminal("run", *CPU, "--seed-file", seed, "--iterations", "1", NO_COLOR="1")
    for words in ("1 of 1 proposals", "a minute", "gains", r"seed: [red]x\x1b[2J.py"):
        assert words in output
    assert "\x1b[2J" not in output and not re.search(r"\x1b\[[\d;]*(3|9)[0-8][;m]", output)
