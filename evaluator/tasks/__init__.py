"""The built-in tasks. Each is one module here that names its class `TASK`, and one folder of `seeds/`."""

from __future__ import annotations

import ast
import difflib
import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from ..protocol import Problem, UsageError

if TYPE_CHECKING:
    import torch

    from ..task import Task


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def resolve(name: str) -> str:
    if name not in names():
        raise UsageError(unknown(name))
    return name


def unknown(name: str) -> str:
    nearest = difflib.get_close_matches(name.lower(), names(), n=1, cutoff=0)[0]
    return f"There is no task {name!r}. Did you mean {nearest}? The tasks are: {', '.join(names())}."


def summary(name: str) -> str:
    """The first line of the module's docstring. It is read as text, because the module imports torch."""
    source = Path(__file__).with_name(f"{resolve(name)}.py").read_text(encoding="utf-8")
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def load(name: str, device: torch.device) -> Task:
    task: Task = importlib.import_module(f"{__name__}.{resolve(name)}").TASK(device)
    return task


def from_problem(problem: Problem, device: torch.device) -> Task:
    return load(problem.name, device)
