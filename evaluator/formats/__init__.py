"""From what `--task` names to a `Problem`, which is plain data, and from that to a `Task`."""

from __future__ import annotations

import importlib.util
import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import tasks
from ..protocol import Brief, Problem, UsageError
from ..sandbox import imports
from . import sources
from .base import Format, Target

if TYPE_CHECKING:
    import torch

    from ..task import Task

# Each is a module here that defines `FORMAT`. The first to recognise a task reads it.
NAMES = ("built_in", "function", "layer", "kernelbench", "sol_execbench", "gpu_mode")


def get(name: str) -> Format:
    if name not in NAMES:
        raise UsageError(f"This version of evolve cannot read tasks of the format {name!r}. Upgrade evolve.")
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found


def accepted() -> str:
    return f"--task takes {', or '.join(get(name).accepts for name in NAMES)}."


def find(task: str, **options: Any) -> Problem:
    """Only for a function or a Module does this import torch, or run any of the task's code."""
    target = Target(task, options)
    for each in map(get, NAMES):
        if each.recognises(target):
            for name in options.keys() - {*each.options, "compile"}:
                users = " or ".join(other.accepts for other in map(get, NAMES) if name in other.options)
                raise UsageError(f"--{name} is for {users}, and {task} is not one. Leave it out.")
            return _located(each.read(target), target.path)
    if target.exists:
        raise UsageError(f"{target.path} is not a task. {accepted()}")
    if not any(mark in task for mark in "/.~"):
        raise UsageError(f"{tasks.unknown(task)} {accepted()}")
    raise UsageError(f"There is no file or folder {task!r}. Check the path, which starts from {Path.cwd()}.")


def _located(problem: Problem, path: Path) -> Problem:
    """Keep the name of a task that is one file, and refuse a task that imports a module from beside it."""
    if path.suffix.lower() == ".py" and len(problem.files) == 1:
        problem = replace(problem, file_names=dict.fromkeys(problem.files, path.name))
    for package, place in _absent_packages(problem):
        if imports.is_in(path if path.is_dir() else path.parent, package):
            raise UsageError(f"{place} imports {package}. {imports.hidden(package, 'beside the task')}")
    return problem


def _absent_packages(problem: Problem) -> list[tuple[str, str]]:
    """Each with the file and the line that import it."""
    return [
        (package, f"{problem.file_names.get(file, file)}, line {line},")
        for package, (file, line) in sources.packages(problem.files, "reference.py").items()
        if importlib.util.find_spec(package) is None
    ]


def require(problem: Problem) -> None:
    """Refuse a problem that imports a package which this machine lacks."""
    for package, place in _absent_packages(problem):
        advice = f"{imports.explain(package)} {get(problem.format).package_remedy}".strip()
        raise UsageError(f"{problem.name} needs the package {package}, which its {place} imports. {advice}")


def load(problem: Problem, device: torch.device) -> Task:
    """The task, on the machine that will run it."""
    require(problem)
    task: Task = pkgutil.resolve_name(get(problem.format).task)(problem, device)
    task.file_names = problem.file_names
    return task


def brief(problem: Problem, device: torch.device) -> Brief:
    """The task in words. This works on any machine: it needs neither the device nor the task's packages."""
    task: Task = pkgutil.resolve_name(get(problem.format).task)(problem, device)
    return task.brief()
