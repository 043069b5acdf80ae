"""A task's own errors, and imports that fail."""

import sys
from pathlib import Path

import pytest
import torch
from driving import saved

from evolve.evaluator import formats
from evolve.evaluator.judge import reasons, task_check
from evolve.evaluator.protocol import Job, UsageError

MODEL = """\
import torch
{}
class Model(torch.nn.Module):
    def forward(self, x):
        {}
        return x * 2
def get_inputs():
    return [torch.rand(3)]
def get_init_inputs():
    return []
"""
FOLDER = """\
files: [{name: reference.py, source: mine.py}, {name: utils.py, source: ../common.py}]
benchmarks: [{size: 3}]
"""
REFERENCE = """\
import torch, utils
def generate_input(size):
    return utils.step("generator", torch.rand(size))
def ref_kernel(data):
    return utils.step("reference", data * 2)
def check_implementation(data, output):
    return utils.step("check", torch.equal(output, data * 2))
"""


def error(task):
    with pytest.raises(UsageError) as caught:
        task_check.examine(formats.load(formats.find(task), torch.device("cpu")))
    return str(caught.value)


@pytest.mark.parametrize(("step", "line"), [("import", 1), ("generator", 3), ("reference", 5), ("check", 7)])
def test_an_error_in_a_folder_names_its_files_as_the_user_does(monkeypatch, step, line):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("task").mkdir()
    saved("task/task.yml", FOLDER), saved("task/mine.py", REFERENCE)
    saved(
        "common.py", f"def step(name, x):\n    return x.typo if name == {step!r} else x\nstep('import', 0)\n"
    )
    said = error("task")
    assert "in ../common.py, line 2: return x.typo" in said and f"in mine.py, line {line}: " in said
    assert said.endswith("Fix that line, and start again.")


@pytest.mark.parametrize(
    ("top", "body", "words"),
    [
        ("", "torch.nn.Linear(5, 5)(x)", ["in my task.py, line 5: torch.nn.Linear", "Fix that line"]),
        ("open('data.pt')", "", ["in my task.py, line 2", "sees no others"]),
        (
            "import helper",
            "",
            ["my task.py, line 2, imports helper", "hides helper, which is beside the task"],
        ),
        ("", "import helper", ["in my task.py, line 5", "hides helper"]),
        ("import absent_package", "", ["my task.py, line 2", "absent_package is not installed"]),
    ],
)
def test_an_error_in_a_file_has_its_name_its_line_and_a_remedy(top, body, words):
    Path("tasks").mkdir()
    saved("tasks/helper.py", "")
    said = error(saved("tasks/my task.py", MODEL.format(top, body)))
    assert all(each in said for each in words) and "reference.py" not in said, said


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("work/helper.py", "hides helper, which is in the working directory"),
        ("work/kernels/helper/__init__.py", "hides helper, which is in a folder below"),
        ("home/helper.py", "hides helper, which is in the home folder"),
        ("editable/helper.py", "hides helper, which is an editable install"),
        ("work/other.py", "helper is not installed"),
    ],
)
def test_a_missing_import_says_whether_the_sandbox_hid_it(tmp_path, monkeypatch, file, words):
    for folder in ("work", Path(file).parent):
        Path(folder).mkdir(parents=True, exist_ok=True)
    saved(file, "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.syspath_prepend(tmp_path / "editable")
    monkeypatch.chdir("work")
    reason = reasons.shorten("ModuleNotFoundError: No module named 'helper'")
    assert words in reason and str(tmp_path) not in reason


def test_a_candidates_failed_import_is_explained_by_the_judge(cpu):
    assert "absent_package is not installed" in cpu.evaluate(Job("import absent_package")).reason
