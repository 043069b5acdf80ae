"""An executor takes jobs to judges: on this machine's GPUs, or on a Ray cluster's."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol

from ..evaluator.protocol import Brief, Job, Machine, Result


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
