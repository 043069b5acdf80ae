"""A built-in task, given by its name. Its code is in `tasks/`, and its seeds are in `seeds/`."""

import re
from pathlib import Path

from .. import device, tasks
from ..protocol import Problem
from .base import Format, Target

SEEDS = Path(__file__).parents[2] / "seeds"
# A seed that runs only on some GPUs has such a line, with one compute capability, a range or a minimum.
NEEDS = re.compile(r"^# Needs compute capability (\d+\.\d+)(?: to (\d+\.\d+)|( or later))?", re.MULTILINE)


class BuiltInFormat(Format):
    accepts = "a built-in task's name"
    task = f"{tasks.__name__}:from_problem"

    def recognises(self, target: Target) -> bool:
        return target.text in tasks.names() and "code" not in target.options

    def read(self, target: Target) -> Problem:
        return Problem(target.text, "built_in")

    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        return {path.name: path.read_text(encoding="utf-8") for path in built_in_seeds(problem.name, gpu)}


def built_in_seeds(task: str, gpu: str) -> list[Path]:
    """The task's seeds that can run on this GPU. An unknown GPU gets all the GPU seeds."""
    paths = sorted((SEEDS / task).glob("*.py"))
    paths = [path for path in paths if path.name.startswith("cpu_") == (gpu == "cpu")]
    if gpu == "cpu" or (capability := device.capability(gpu)) is None:
        return paths
    return [path for path in paths if _runs_on(path.read_text(encoding="utf-8"), capability)]


def _runs_on(source: str, capability: device.Capability) -> bool:
    if not (needs := NEEDS.search(source)):
        return True
    lowest, highest = (tuple(map(int, level.split("."))) for level in (needs[1], needs[2] or needs[1]))
    return lowest <= capability and (bool(needs[3]) or capability <= highest)


FORMAT = BuiltInFormat()
