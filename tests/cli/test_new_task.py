"""`new-task`, and the commands of docs/own-task.md as a new user types them."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from driving import NO_TIME_TO_COMPILE, ROOT, saved
from in_process import evolve

from evolve.evaluator import formats

GUIDE = (ROOT / "docs/own-task.md").read_text(encoding="utf-8")
CPU = "--gpu", "cpu"


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def follow(commands, *options):
    """On the CPU, and with no search beyond the seeds."""
    more = {"check": (*CPU, "--no-compile"), "run": (*CPU, "--iterations", 0, *options)}
    words = [shlex.split(line)[1:] for line in commands.splitlines()]
    return "".join(evolve(*command, *more.get(command[0], ())) for command in words)


def refused(program, task):
    verdict = json.loads(
        evolve("check", saved("wrong.py", program), "--task", task, *CPU, "--no-compile", "--json", status=1)
    )
    assert verdict["status"] == "wrong"
    return verdict["reason"]


@pytest.mark.parametrize("name", ["my tasks/norm", "vectorsum"])
def test_new_task_prints_a_command_that_finds_it_and_overwrites_nothing(name):
    *command, task = shlex.split(evolve("new-task", name).splitlines()[-1])
    assert command == ["evolve", "run", "--task"] and formats.find(task).format == "gpu_mode"
    saved(f"{name}/reference.py", "mine")
    assert "overwrites nothing" in evolve("new-task", name, status=2)
    assert Path(name, "reference.py").read_text() == "mine"


def test_the_guide_with_a_folder():
    first, rest = blocks("sh")[0].split("\n", 1)
    follow(first)
    saved("my_norm/task.yml", Path("my_norm/task.yml").read_text().replace("2048", "256"))
    said = follow(rest, "--seed-file", "my_norm/submission.py", *NO_TIME_TO_COMPILE)
    starter = Path("my_norm/submission.py").read_text()
    assert "the task's check passes" not in said and Path("fast_norm.py").read_text().endswith(starter[-150:])
    assert callable(
        runpy.run_path("fast_norm.py")["custom_kernel"]
    )  # Though it imports the folder's task.py.
    assert "not close" in refused(starter.replace("x + residual", "x + 0"), "my_norm")


def test_the_guide_with_a_kernelbench_file():
    problem, solution = (block.replace("1024", "256") for block in blocks("python"))
    saved("gate.py", problem), saved("mine.py", solution)
    follow(blocks("sh")[1])
    candidates = json.loads(evolve("show", "--json"))["candidates"]
    assert [candidate["status"] for candidate in candidates] == ["ok", "ok"]  # Eager and compiled.
    assert "signed" in refused(solution.replace("mul_(x)", "mul_(x.abs())"), "gate.py")

    original, models = runpy.run_path("gate.py"), []
    for kind in (original["Model"], runpy.run_path("fast_gate.py")["ModelNew"]):
        torch.manual_seed(7)
        models.append(kind(*original["get_init_inputs"]()).requires_grad_(False))
    inputs = original["get_inputs"]()
    with torch.compiler.set_stance("force_eager"):
        assert torch.allclose(*(model(*inputs) for model in models))
