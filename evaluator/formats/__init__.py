"""From what `--task` names to a `Problem`, which is plain data, and from that to a `Task`."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING

from .. import tasks
from ..protocol import Brief, Problem, UsageError
from . import sources
from .kernelbench import reading

if TYPE_CHECKING:
    import torch

    from ..task import Task

KINDS = "--task also takes a GPU MODE problem's folder, or a KernelBench .py file."


def find(task: str) -> Problem:
    """Runs none of the task's code, and imports no torch."""
    if task in tasks.names():
        return Problem(task)
    path = Path(os.path.expanduser(task))  # noqa: PTH111 - Path's own raises for an unknown user
    if not (task and os.path.exists(path)):  # noqa: PTH110 - and here for a name that is too long
        raise _not_found(task)
    if path.suffix.lower() == ".py" and not path.is_dir():
        return reading.read(path)
    if path.suffix.lower() in (".yml", ".yaml") or path.is_dir():
        from .gpu_mode import folder  # With it comes yaml, which most commands can do without.

        return folder.read(path)
    raise UsageError(f"{path} is not a task. Give a folder with a task.yml, or a KernelBench .py file.")


def require(problem: Problem) -> None:
    """Refuse a problem that imports a package which this machine lacks."""
    for package, file in sources.packages(problem.files, "reference.py").items():
        if importlib.util.find_spec(package) is None:
            remedy = ", or list its file under `files` in task.yml" if problem.format == "gpu_mode" else ""
            raise UsageError(
                f"{problem.name} needs the package {package}, which its {file} imports and this machine "
                f"lacks. Install it{remedy}."
            )


def load(problem: Problem, device: torch.device) -> Task:
    """For the machine that is to run the task."""
    require(problem)
    return _task(problem, device)


def brief(problem: Problem, device: torch.device) -> Brief:
    """For any machine: this needs neither the device nor the task's packages."""
    return _task(problem, device).brief()


def _task(problem: Problem, device: torch.device) -> Task:
    if problem.format == "gpu_mode":
        from .gpu_mode.task import GpuMode

        return GpuMode(problem, device)
    if problem.format == "kernelbench":
        from .kernelbench.task import KernelBench

        return KernelBench(problem, device)
    return tasks.load(problem.name, device)


def _not_found(task: str) -> UsageError:
    if not any(mark in task for mark in "/.~"):
        try:
            tasks.resolve(task)
        except UsageError as error:
            return UsageError(f"{error} {KINDS}")
    return UsageError(f"There is no file or folder {task!r}. Check the path, which starts from {Path.cwd()}.")
