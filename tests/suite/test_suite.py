"""Whole suites. Most have judges that make their times up, since a real one takes seconds to start."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import driving
import pytest
import synthetic
from driving import fenced, saved
from endpoint import Endpoint
from in_process import evolve, shown

from benchmarks.system.workers import REFERENCE, write_task
from evolve import Run
from evolve.cli import interrupts
from evolve.evaluator.protocol import Comparison, Result, UsageError
from evolve.executors.pool import NoWorker
from evolve.executors.worker import WorkerInfo
from evolve.storage import suites
from evolve.suite import allocation, loop, making

KERNELBENCH = """\
import torch
class Model(torch.nn.Module):
    def forward(self, x): return x * 3
def get_inputs(): return [torch.rand(8)]
def get_init_inputs(): return []
"""
QUICK = "--gpu", "cpu", "--no-compile"


class Judges:
    """What the made-up judges do, and have done. Every program takes as long as the baseline."""

    def __init__(self):
        self.starts, self.meet = [], None
        self.hangs, self.wrong, self.bad_slot = set(), set(), None


@pytest.fixture
def judges(monkeypatch):
    script = Judges()

    class Worker:
        def __init__(self, problem, card, *_):
            self.task, self.card, self.name, self.stopped = problem.name, card, card.key, threading.Event()

        def start(self):
            script.starts.append((self.task, self.card.slot))
            if self.task in script.hangs:
                self.stopped.wait(60)
            if self.card.slot == script.bad_slot:
                raise UsageError("The GPU fell off the bus.")
            if script.meet:
                script.meet.wait(20)
            machine = replace(synthetic.CARD, gpu="cpu", uuid=self.card.key)
            return WorkerInfo(machine, replace(synthetic.BRIEF, name=self.task, leaderboard=None), 1)

        def evaluate(self, job):
            time.sleep(0.01)
            if self.task in script.wrong:
                return Result("wrong", "not the double")
            comparison = Comparison("too_close", 100.0) if job.rival else None
            return synthetic.timed(100, job.mode == "confirm", comparison=comparison, seconds=0.01)

        def alive(self):
            return True

        def stop(self):
            self.stopped.set()

    monkeypatch.setattr("evolve.executors.local.DeviceWorker", Worker)
    monkeypatch.setattr(loop, "CLOSING_SECONDS", 0.0)
    return script


@pytest.fixture
def model():
    def answer(_):
        return fenced(f"N = {time.monotonic_ns()}\n{driving.SUM}")

    with Endpoint(answer) as endpoint:
        endpoint.options = "--base-url", endpoint.url, "--model", "scripted", "--proposers", "llm"
        yield endpoint


def folder_of(*names):
    for name in names:
        write_task(Path("tasks") / name)
    return "--task", "tasks", *QUICK


def listed():
    return {run["name"]: run for run in json.loads(evolve("list", "--json"))}


def proposals():
    return {name: run["candidates"] - 1 for name, run in listed().items()}


def record():
    (found,) = suites.suites(Path("runs")).values()
    return found


def interrupted(monkeypatch, when, *arguments):
    """The command gets a Ctrl-C at its first step after `when` holds."""

    def checkpoint():
        if when():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(interrupts, "checkpoint", checkpoint)
        return evolve(*arguments, status=130)


def test_a_real_suite_survives_kills_while_it_is_made_and_while_it_searches():
    command = "run", *folder_of("a", "broken", "c"), "--budget", "89s"
    saved("tasks/broken/reference.py", REFERENCE + "raise ValueError('a typo')\n")
    dies_midway = (
        "import os, pathlib, sys; from evolve import cli; move = pathlib.Path.rename\n"
        "pathlib.Path.rename = lambda a, b: os.kill(os.getpid(), 9) if b.name == 'broken' else move(a, b)\n"
        "cli.main()"
    )
    env = os.environ | {"PYTHONPATH": str(driving.ROOT)}
    assert (
        subprocess.run([sys.executable, "-c", dies_midway, *command], env=env).returncode == -signal.SIGKILL
    )
    assert [name for name, run in listed().items() if run["path"]] == ["a"] and len(listed()) == 3

    process = driving.start("resume")
    assert any(line.startswith("a: ") and "µs" in line for line in process.stdout), process.stderr.read()
    assert "Another evolve is working" in evolve(*command, status=2)
    process.kill()
    process.communicate()
    before, used = shown("a"), record().used

    process = driving.start(*command, "--json")
    output, errors = process.communicate(timeout=120)
    runs = json.loads(output)
    assert (
        process.returncode == 2 and "a typo" in errors.rpartition("error:")[2] and "Traceback" not in errors
    )
    assert runs == list(listed().values()) and [run["name"] for run in runs] == ["a", "broken", "c"]
    assert [bool(run["time_us"]) for run in runs] == [True, False, True]
    assert shown("a") == before and 0 < used < record().used <= 89 and record().has_ended


def test_a_folder_gives_its_tasks_in_order_and_each_has_a_name_of_its_own():
    folder_of("b", "vectorsum", ".hidden")
    Path("tasks/notes").mkdir()
    for name, text in {"a.py": KERNELBENCH, "utils.py": "X = 1", "set.yaml": "", "README.md": ""}.items():
        saved(f"tasks/{name}", text)
    given = "--task", "tasks/", "--task", "vectorsum", "--task", Path("tasks/b").absolute()
    output = evolve("run", *given, "--queue-only", "--gpu", "cpu", "--precision", "bf16")
    assert "left out of tasks: notes, utils.py." in output
    assert list(listed()) == ["a", "b", "vectorsum", "vectorsum-2"]
    problems = [Run(name)._archive.problem for name in listed()]
    assert [each.spec.get("precision") for each in problems] == ["bf16", None, None, None]
    assert [each.format for each in problems] == ["kernelbench", "gpu_mode", "gpu_mode", "built_in"]


def test_a_settings_file_lists_tasks_from_its_own_folder_and_name_marks_the_runs(judges):
    write_task(Path("far away/a"))
    config = saved(
        "far away/c.toml", 'task = ["a", "vectoradd"]\nname = "night"\ngpu = "cpu"\niterations = 0\n'
    )
    evolve("run", "--config", config, "--queue-only")
    assert list(listed()) == ["night-a", "night-vectoradd"]
    assert "is a suite" in evolve("show", "night", status=2)
    assert "Geometric mean: 1.000x" in evolve("resume", "runs/night/", "--config", config)
    for line in 'task = ["a"]', 'precision = "fp16"':
        assert "cannot change" in evolve("resume", "--config", saved(config, line), status=2)


@pytest.mark.parametrize(
    ("command", "words"),
    {
        "run --task empty": "holds none",
        "run --task .": "such as empty",
        "run --task tasks --target 5": "for one task",
        "run --task tasks --seed-file x.py": "for one task",
        "run --task tasks --precision fp16": "none of the tasks is one",
        "run --task tasks --budget soon": "90s, 10m or 2h",
        "run --task tasks --proposers llm": "Set OPENAI_API_KEY",
        "run --task tasks --gpu b999": "There is no 'b999' here",
        "run --task tasks --prompts nowhere": "no .j2 template",
        "run --task no.py --task none.py": "No run could be made",
        "check x.py --task vectorsum --task sort": "Only `evolve run` takes several",
        "list --csv --json": "do not go together",
    }.items(),
)
def test_bad_input_leaves_nothing_behind(command, words):
    folder_of("a", "b")
    Path("empty").mkdir()
    assert words in evolve(*command.split(), status=2)
    assert not any(Path().glob("runs/*"))


def test_the_exit_status_is_the_highest_and_a_broken_task_costs_only_itself(judges):
    judges.wrong = {"a"}
    output = evolve("run", *folder_of("a", "b"), status=1)
    assert "a: no correct kernel (the reference: not the double)" in output and listed()["b"]["time_us"]
    saved("tasks/c.py", "not Python at all")
    assert "c.py, line 1" in evolve("run", *folder_of(), status=2)
    assert listed()["b-2"]["time_us"] and "invalid syntax" in listed()["c.py"]["error"]
    saved("tasks/c.py", KERNELBENCH)
    judges.starts.clear()
    evolve("resume", status=1)
    assert judges.starts == [("c", 0)] and "c.py" not in listed()


def test_a_task_whose_judge_never_starts_is_cut_off_for_the_others_and_then_by_the_budget(
    judges, monkeypatch
):
    judges.hangs = {"a"}
    monkeypatch.setattr(allocation, "FIRST_RESULT_SECONDS", (0.3, 0.3))
    started = time.monotonic()
    assert "the budget is spent" in evolve("run", *folder_of("a", "b"), "--budget", "5s", status=1)
    assert time.monotonic() - started < 30 and listed()["b"]["time_us"] and listed()["a"]["unevaluated"]


def test_tasks_run_side_by_side_and_each_keeps_its_own_log(judges):
    judges.meet = threading.Barrier(2)
    evolve("run", *folder_of("north", "south"), "--workers", "2")
    assert sorted(judges.starts) == [("north", 0), ("south", 1)]
    for name, other in ("north", "south"), ("south", "north"):
        log = Path(f"runs/{name}/run.log").read_text()
        assert (
            f"{name} (" in log and "screen " in log and other not in log and log.count("Stopped after") == 1
        )


def test_a_broken_worker_costs_no_task(judges):
    judges.bad_slot = 1
    assert "will be tried on another worker" in evolve("run", *folder_of(*"abcd"), "--workers", "2")
    assert all(run["time_us"] for run in listed().values())


def test_iterations_are_for_each_task_and_hold_across_an_interruption(judges, model, monkeypatch):
    command = "run", *folder_of(*"abc"), *model.options, "--iterations", "3", "--concurrency", "1"
    judges.hangs = {"b"}
    output = interrupted(monkeypatch, lambda: len(judges.starts) > 1, *command, "--workers", "1")
    judges.hangs = set()
    assert "evolve resume runs/suite-" in output and "--workers 1" in output
    evolve("resume")
    assert proposals() == dict.fromkeys("abc", 3) and Counter(judges.starts)["a", 0] == 1
    evolve("resume", "--iterations", "1")
    evolve("resume", "b", "--iterations", "2")
    assert proposals() == {"a": 4, "b": 6, "c": 4}


@pytest.mark.parametrize(
    "cap", [("--max-tokens-total", "12000"), ("--max-cost", "12", "--price", "1000,1000")]
)
def test_a_cap_on_spending_is_for_the_whole_suite_and_no_task_takes_it_all(judges, model, cap):
    command = "run", *folder_of(*"abc"), *model.options, *cap, "--budget", "10m", "--concurrency", "1"
    assert f"{cap[0]} 12" in evolve(*command)
    spent = [Run(name)._store.get("spending") for name in "abc"]
    largest = max(len(request.prompt) // 4 + 100 for request in model.requests)
    assert 12000 <= sum(tokens for _, tokens, _ in spent) < 12000 + largest and min(proposals().values()) > 0
    asked = len(model.requests)
    evolve("resume")
    assert len(model.requests) == asked


def test_patience_is_for_each_task(judges, model):
    evolve("run", *folder_of(*"ab"), *model.options, "--patience", "2", "--concurrency", "1")
    assert proposals() == {"a": 2, "b": 2}


def test_turns_alternate_by_worth_and_no_reply_is_thrown_away(judges, model, monkeypatch):
    monkeypatch.setattr(
        "evolve.suite.member.worth_of", lambda archive: {"a": 1, "b": 2}[archive.problem.name]
    )
    command = "run", *folder_of(*"ab"), *model.options, "--budget", "10m", "--concurrency", "2"
    monkeypatch.setattr(allocation, "TURNS_EACH", 2000)
    monkeypatch.setattr(allocation, "USUAL_TURN", 0)
    interrupted(monkeypatch, lambda: len(judges.starts) > 3, *command)
    assert [task for task, _ in judges.starts[:4]] == ["b", "a", "b", "a"]
    replies = sum(Run(name)._store.get("spending")[0] for name in "ab")
    assert len(model.requests) - 2 <= replies == sum(proposals().values())


def test_once_a_reply_has_outlasted_a_first_turn_the_others_ask_for_none(judges, model, monkeypatch):
    judges.hangs, model.answer = {"c"}, lambda _: threading.Event().wait(30) or ""
    command = "run", *folder_of(*"abc"), *model.options, "--budget", "9s", "--concurrency", "1"
    interrupted(monkeypatch, lambda: len(judges.starts) > 2, *command)
    assert len(model.requests) <= 1 and listed()["b"]["time_us"]


def test_a_cluster_with_no_free_worker_is_no_fault_of_a_task(monkeypatch):
    def no_worker(*_):
        raise NoWorker("No worker joined.")

    monkeypatch.setattr("evolve.executors.sharing.open_executor", no_worker)
    assert evolve("run", *folder_of(*"ab"), status=2) == "error: No worker joined.\n"
    assert not record().has_ended and not any(member.error for member in record().members)


def test_the_same_command_goes_on_but_a_task_that_has_changed_starts_anew(judges, monkeypatch):
    command = "run", *folder_of(*"abc"), "--budget", "10m"
    interrupted(monkeypatch, lambda: len(judges.starts) > 2, *command)
    saved("tasks/b/reference.py", REFERENCE + "# Edited.\n")
    judges.starts.clear()
    assert "tasks/b has changed" in evolve(*command)
    assert list(listed()) == ["a", "b", "c", "b-2"] and ("a", 0) not in judges.starts


def test_a_later_single_run_is_what_resume_goes_on_with(judges, monkeypatch):
    interrupted(monkeypatch, lambda: True, "run", *folder_of(*"ab"))
    evolve("run", "--task", "tasks/a", *QUICK, "--queue-only", "--name", "alone")
    assert "Run: runs/alone" in evolve("resume", "--iterations", "0")
    assert [name for name, run in listed().items() if run["time_us"]] == ["alone"]


def test_a_suite_from_someone_else_runs_no_command_and_reads_no_task(judges, monkeypatch):
    make_run = making.make_run
    with monkeypatch.context() as patch:
        patch.setattr(
            making, "make_run", lambda *given: make_run(*given) if given[2].task == "tasks/a" else ctrl_c()
        )
        evolve("run", *folder_of(*"ab"), "--name", "s", "--model-command", "touch secret", status=130)
    assert "secret" not in Path("runs/s/suite.json").read_text()
    shutil.copytree("runs", "theirs")
    theirs = suites.load(Path("theirs/s"))
    theirs.options["model_command"] = theirs.limits["model_command"] = "touch ran"
    suites.save(Path("theirs/s"), theirs)
    assert "a copy of a suite reads no task" in evolve("resume", "--runs-dir", "theirs", status=2)
    assert not Path("ran").exists() and Run("theirs/s-a").best and not Path("theirs/s-b").exists()
    theirs.members[0].run = "../runs/s-a"
    suites.save(Path("theirs/s"), theirs)
    assert "names a run outside" in evolve("resume", "theirs/s", status=2)
    saved("theirs/s/suite.json", "{")
    assert "Its runs are whole" in evolve("resume", "theirs/s", status=2)
    assert "s-a" in evolve("list", "--runs-dir", "theirs")


def ctrl_c():
    raise KeyboardInterrupt
