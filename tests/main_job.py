"""The main job from end to end, through every dependency. `scripts/lowest-versions` runs this."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

from driving import SLOW, SUM, evolve, fenced, saved, shown
from endpoint import Endpoint

from evolve.cli import COMMANDS
from evolve.evaluator import rules
from evolve.proposers.llm.defaults import PREFERRED
from evolve.proposers.llm.prices import list_price

MODEL = PREFERRED[0]
TUNABLE = "K = 0  # knob: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9\n"


def test_help():
    assert "--task" in evolve("--help")
    for command in COMMANDS:
        assert f"evolve {command}" in evolve(command, "--help")
    assert "--no-such-flag" in evolve("run", "--no-such-flag", status=2)


def test_run_show_report_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count = itertools.count()
    with Endpoint(lambda _: fenced(f"{TUNABLE}{SUM}\nMARK = {next(count)}\n"), models=[MODEL]) as endpoint:
        options = ["--gpu", "cpu", "--iterations", "6", "--seed-file", saved("seed.py", TUNABLE + SLOW)]
        variables = {"OPENAI_API_KEY": "sk-scripted", "OPENAI_BASE_URL": endpoint.url}
        # The endpoint reports no cost, so this limit needs the model's list price.
        evolve("run", "--task", "vectorsum", "--max-cost", "5", *options, **variables)
    run = shown()
    passed = {candidate["origin"] for candidate in run["candidates"] if candidate["status"] == "ok"}
    assert passed == {"seed", "llm", "tuner"}
    assert {request["model"] for request in endpoint.requests} == {MODEL}
    assert "$0." in (summary := evolve("show")), summary
    assert "custom_kernel" in evolve("show", "--id", run["best"]["id"])

    evolve("report", "-o", "report.html")
    assert run["best"]["id"] in Path("report.html").read_text()
    evolve("export", "-o", "best.py")
    assert "MARK" in Path("best.py").read_text()


def test_every_default_model_has_a_price():
    assert not [model for model in PREFERRED if not list_price(model, 1000, 1000)]


def test_a_task_folder_is_written_and_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evolve("new-task", "mine")
    evolve("run", "--task", "mine", "--gpu", "h100", "--queue-only")
    assert json.loads(evolve("list", "--json"))[0]["task"] == "mine"


def test_the_submission_rules_pass_an_honest_program():
    assert rules.violation(SUM) is None


def test_ninja_is_installed_where_a_worker_looks():
    subprocess.run([Path(sys.executable).with_name("ninja"), "--version"], check=True)
