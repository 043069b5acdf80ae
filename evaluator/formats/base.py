"""What each format provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..protocol import Brief, Problem, UsageError

COMPILE_MODE_KNOB = 'MODE = "default"  # knob: "default", "max-autotune-no-cudagraphs"'
GENERATED = "generated: "  # Starts the name of a seed that was written from the task's traced code.


@dataclass(frozen=True)
class Target:
    """What the user asks to optimize."""

    text: str  # The value of `--task`.
    options: Mapping[str, Any] = field(default_factory=dict)  # Those that were given, such as `precision`.

    @property
    def path(self) -> Path:
        return Path(os.path.expanduser(self.text))  # noqa: PTH111 - Path's own raises for an unknown user

    @property
    def exists(self) -> bool:
        return bool(self.text) and os.path.exists(self.path)  # noqa: PTH110 - Path's raises for a long name


class Format(ABC):
    """One way to state a task. A method imports torch or runs the task's own code only if it says so."""

    accepts: str  # What `--task` names, in words for a message.
    task: str  # As `module:name`, what builds the `Task` from a problem and a device. It may import torch.
    entry_point = "custom_kernel(data)"  # What a candidate defines.
    options: tuple[str, ...] = ()  # The options that change how it is read.
    package_remedy = ""  # Any way of its own to give a task a module that is not installed.

    @abstractmethod
    def recognises(self, target: Target) -> bool: ...

    def is_task(self, target: Target) -> bool:
        """Whether it is meant as a task. `recognises` may also take what `read` only gives advice on."""
        return self.recognises(target)

    @abstractmethod
    def read(self, target: Target) -> Problem:
        """Raises `UsageError` if the task is broken. The problem's `format` is this module's name."""

    @abstractmethod
    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        """The programs that a search starts from, by the name that each is shown under."""

    def program(self, problem: Problem, path: Path, text: str) -> str:
        """The program in a user's file, which may be in a form of the format's own. Raises `UsageError`."""
        if path.suffix.lower() == ".json":
            raise UsageError(
                f"{path} is JSON, and {problem.name} takes no solution file. Give a Python file."
            )
        return text

    def try_out(self, problem: Problem, gpu: str) -> None:  # noqa: B027 - most formats leave it to the judge
        """Raise `UsageError` for a fault that shows before a run is made. This may run the task's code."""

    def slow_imports(self, problem: Problem) -> list[str]:
        """Modules that most of its workers need. They are imported once, before any worker is forked."""
        return []

    def default_export(self, brief: Brief) -> str:
        return "submission" if brief.leaderboard else "plain"
