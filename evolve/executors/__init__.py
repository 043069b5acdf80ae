"""An executor takes jobs to judges: on this machine's GPUs, or on a Ray cluster's."""

import pkgutil
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from ..evaluator.protocol import Brief, Job, Machine, Problem, Result
from ..settings import Settings

EXECUTORS = {  # The setting that selects each, and the function that opens it, as MODULE:NAME.
    "ray": "evolve.executors.cluster:on_ray",
}
DEFAULT = "evolve.executors.local:on_this_machine"


class Executor(Protocol):
    machine: Machine  # The primary GPU, which runs all jobs but screenings. It changes if it is lost.
    brief: Brief

    @property
    def capacity(self) -> int:
        """Jobs that are worth having under way at once. It changes as workers come and go."""

    def submit(self, job: Job) -> Future[Result]:
        """Never raises. A fault of the machine is tried again before it is given as `infra_error`."""

    def abandon(self) -> None:
        """Stop every job under way, whose results then mean nothing. More may be submitted."""


def open_executor(
    problem: Problem, gpu: str, settings: Settings, hidden: Sequence[Path] = (), primary: str | None = None
) -> AbstractContextManager[Executor]:
    """Candidates cannot see the `hidden` folders. The GPU with the uuid `primary` is preferred."""
    name = next((name for setting, name in EXECUTORS.items() if getattr(settings, setting)), DEFAULT)
    opened: AbstractContextManager[Executor] = pkgutil.resolve_name(name)(
        problem, gpu, settings, hidden, primary
    )
    return opened
