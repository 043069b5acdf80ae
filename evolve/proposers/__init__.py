"""What writes to the queue during a search."""

from __future__ import annotations

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any, Protocol


class Proposer(Protocol):
    """The loop calls these from one thread, and none of them may wait."""

    name: str
    share: float  # Its weight where proposals are counted out.
    made: int  # Proposals queued or under way.

    def propose(self, hungry: bool) -> bool:
        """Start one proposal, if it has one now. The executor is `hungry` if the queue cannot fill it."""

    def collect(self) -> None:
        """Queue the proposals that have come in."""

    @property
    def pending(self) -> Collection[Future[Any]]:
        """Done when there is something to collect."""

    @property
    def stuck(self) -> bool:
        """It can make none now, for another cause than too many being under way."""

    @property
    def will_retry(self) -> bool:
        """It is stuck, but only until it tries again."""

    @property
    def trouble(self) -> str | None:
        """A fault outside the run that keeps it stuck, with the remedy."""
