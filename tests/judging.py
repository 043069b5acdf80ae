"""The judge's checks on a program, in this process: no sandbox and no timing, so a test is quick."""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

import torch

from evolve.evaluator import formats
from evolve.evaluator.closeness import copied, tensors
from evolve.evaluator.ipc import layout
from evolve.evaluator.judge import task_check
from evolve.evaluator.judge.trial import Trial
from evolve.evaluator.protocol import Fault
from evolve.evaluator.task import label


def examined(problem, device="cpu"):
    """The task, with the warnings of the judge's first look at it in `task.warnings`."""
    task = formats.load(problem, torch.device(device))
    task.warnings = task_check.examine(task)
    return task


@contextlib.contextmanager
def loaded(task, program):
    """The `custom_kernel` that a worker would call."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (task.files() | {"submission.py": program}).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        sys.path.insert(0, folder)
        try:
            yield runpy.run_path(f"{folder}/{task.entry}.py")["custom_kernel"]
        finally:
            sys.path.remove(folder)
            for name in ("submission", "reference"):
                sys.modules.pop(name, None)


def refusal(task, program):
    """Why the program is wrong, or None."""
    with loaded(task, program) as kernel:
        for case in (*task.tests(), *task.ranked(), *task.ranked()):
            trial = Trial(task, case)
            trial.stage(arena := torch.empty(trial.size + 1, dtype=torch.uint8, device=task.device))
            data = layout.build(trial.tree, arena)
            written = [tensors(data)[index] for index in trial.compared]
            getattr(kernel, "prepare", lambda: None)()
            try:
                output = copied(kernel(data))
            except Fault as fault:
                return f"at {label(case)}: {fault.reason}"
            if problem := trial.mismatch(output):
                return f"at {label(case)}: {problem}{trial.less_exact_side(output)}"
            if problem := trial.write_mismatch(written) or (
                trial.input_changed(arena) and "writes its input"
            ):
                return f"at {label(case)}: {problem}"
    return None
