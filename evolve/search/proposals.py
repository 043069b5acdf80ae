"""What a proposer is, and how several share a run's limits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any

from ..evaluator.protocol import UsageError
from ..settings import Settings
from .archive import Archive
from .snapshot import Supply


class Proposer(ABC):
    """Adds candidates to the queue. The loop calls it from one thread, so no method may wait."""

    share = 1.0  # Its weight where --iterations or --patience divides a number of proposals.
    uses_model = False  # If so, it is asked ahead of need. Others are asked only when a worker would idle.
    trouble: str | None = None  # A fault outside the run that keeps it stuck, with the remedy.

    def __init__(self, archive: Archive, settings: Settings) -> None:
        self.archive, self.settings = archive, settings
        self.made = 0  # The loop counts these.

    @abstractmethod
    def propose(self) -> bool:
        """Queue one candidate with `archive.add`, or start work on one. Return False if there is none now."""

    @property
    @abstractmethod
    def stuck(self) -> bool:
        """Whether it has nothing to propose. A run ends when every proposer is stuck."""

    @property
    def pending(self) -> Collection[Future[Any]]:
        """Proposals that are on their way. The loop calls `collect` when one is done."""
        return ()

    @property
    def will_retry(self) -> bool:
        """Whether it is stuck only until it tries again."""
        return False

    def collect(self) -> None:  # noqa: B027 - most proposers queue at once, and have nothing to collect
        """Queue the pending proposals that have arrived."""

    def close(self) -> None:  # noqa: B027 - most proposers have nothing under way
        """End any work that would outlive the search."""

    def limit_reached(self) -> str | None:
        """A limit of its own that ends the run, such as a cost."""
        return None


class Proposals:
    def __init__(self, proposers: Sequence[Proposer], settings: Settings) -> None:
        self.proposers, self.patience = proposers, settings.patience or math.inf
        self.allowed = math.inf if settings.iterations is None else settings.iterations
        self.fault: str | None = None
        self._made_at_gain = 0

    def make_one(self, worker_is_idle: bool) -> bool:
        """The later a proposal is made, the more results it can draw on. So most wait for an idle worker."""
        for proposer in self.proposers:
            if (worker_is_idle or proposer.uses_model) and self._has_turn(proposer) and proposer.propose():
                proposer.made += 1
                return True
        return False

    def collect(self) -> None:
        for proposer in self.proposers:
            try:
                proposer.collect()
            except UsageError as error:
                self.fault = self.fault or str(error)

    def close(self) -> None:
        for proposer in self.proposers:
            proposer.close()

    def pending(self) -> list[Future[Any]]:
        return [future for proposer in self.proposers for future in proposer.pending]

    def note_gain(self) -> None:
        self._made_at_gain = sum(proposer.made - len(proposer.pending) for proposer in self.proposers)

    def supply(self) -> Supply:
        made = sum(proposer.made for proposer in self.proposers)
        return Supply(
            made=made,
            made_at_gain=self._made_at_gain,
            allowed=self.allowed,
            limit_reached=self._limit_reached(made),
            pending=bool(self.pending()),
            exhausted=all(proposer.stuck and not proposer.will_retry for proposer in self.proposers),
            uses_model=any(proposer.uses_model for proposer in self.proposers),
        )

    def raise_trouble(self) -> None:
        """A search that had no working proposer left has failed, whatever limit it stopped at."""
        troubles = [proposer.trouble for proposer in self.proposers if proposer.trouble]
        if troubles and all(proposer.stuck for proposer in self.proposers):
            raise UsageError(troubles[0])

    def _limit_reached(self, made: int) -> str | None:
        if made >= self.allowed:
            return f"--iterations {made} is reached" if made else "the queue is empty"
        if made - self._made_at_gain >= self.patience:
            return f"--patience {self.patience} is reached with no gain"
        return next(filter(None, (proposer.limit_reached() for proposer in self.proposers)), None)

    def _has_turn(self, proposer: Proposer) -> bool:
        """Proposers use up a count in step, or the tuner would spend it before a model had replied once."""
        count = min(self.allowed, self._made_at_gain + self.patience)
        others = [other for other in self.proposers if other is not proposer and not other.stuck]
        if count == math.inf or not others:
            return True
        if proposer.made >= count * proposer.share / sum(each.share for each in (proposer, *others)):
            return False
        return all(
            proposer.made / proposer.share < (other.made - len(other.pending)) / other.share
            for other in others
            if other.pending
        )
