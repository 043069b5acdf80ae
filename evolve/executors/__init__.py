"""What reads from the queue: something that gets jobs to a judge."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Protocol

from ..evaluator.protocol import Brief, Job, Machine, Result


class Executor(Protocol):
    machine: Machine
    brief: Brief
    capacity: int  # Jobs that are worth having under way at once.

    def submit(self, job: Job) -> Future[Result]:
        """A fault of the machine is tried again before it is given as `infra_error`."""

    def abandon(self) -> None:
        """Stop every job under way, whose results then mean nothing. More may be submitted."""
