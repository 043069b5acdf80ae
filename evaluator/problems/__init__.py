"""From what `--task` names to a `Problem`, which is plain data, and from that to a `Task`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import tasks
from ..protocol import Problem

if TYPE_CHECKING:
    import torch

    from ..task import Task


def find(task: str) -> Problem:
    """Runs none of the task's code, and imports no torch."""
    return Problem(tasks.resolve(task))


def load(problem: Problem, device: torch.device) -> Task:
    return tasks.load(problem.name, device)
