"""When a search stops, how long its jobs take, and how counted proposals are shared out."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from statistics import median

from ..evaluator.protocol import Mode, Result
from ..proposers import Proposer
from ..proposers.agent import spending
from ..settings import Settings
from ..storage.records import Evaluation
from .archive import Archive

DEFAULT_SECONDS = 300.0
SCREENINGS = 4  # What a first confirmation is taken to cost, within these seconds:
FIRST_CONFIRMATION = 5.0, 30.0


class Budget:
    def __init__(self, settings: Settings, started: float) -> None:
        self.settings, self.started = settings, started
        self.seconds = settings.budget or (DEFAULT_SECONDS if settings.iterations is None else math.inf)
        self.proposals = math.inf if settings.iterations is None else settings.iterations
        self.made = self.made_at_gain = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def closed(self, archive: Archive, proposers: Sequence[Proposer]) -> str | None:
        """Why no more may be proposed. A gain can reopen what patience has closed."""
        settings = self.settings
        made = self.made = sum(proposer.made for proposer in proposers)
        if made >= self.proposals:
            return f"--iterations {made} is reached" if made else "the queue is empty"
        if made - self.made_at_gain >= (settings.patience or math.inf):
            return f"--patience {settings.patience} is reached with no gain"
        if all(proposer.name != "llm" for proposer in proposers):
            return None
        spent = spending(archive)
        if spent.tokens >= settings.max_tokens_total:
            return (
                f"{spent.tokens:,} tokens are spent, and --max-tokens-total is {settings.max_tokens_total:,}"
            )
        if settings.max_cost and (spent.cost or 0) >= settings.max_cost:
            return f"${spent.cost:.4g} is spent, and --max-cost is ${settings.max_cost:g}"
        return None

    def has_turn(self, proposer: Proposer, everyone: Sequence[Proposer]) -> bool:
        """A count is spent in step, or the tuner would use it up before a model had replied once."""
        count = min(self.proposals, self.made_at_gain + (self.settings.patience or math.inf))
        others = [other for other in everyone if other is not proposer and not other.stuck]
        if count == math.inf or not others:
            return True
        if proposer.made >= count * proposer.share / sum(each.share for each in (proposer, *others)):
            return False
        return all(
            proposer.made / proposer.share < (other.made - len(other.pending)) / other.share
            for other in others
            if other.pending
        )

    def on_target(self, archive: Archive) -> bool:
        leader = archive.leader() if self.settings.target else None
        if not (leader and leader.time_us) or archive.timed_on(leader) != archive.machine:
            return False
        return leader.time_us <= (self.settings.target or 0)


class Pace:
    """The seconds that jobs take, going by the latest. From one task to another they differ a hundredfold."""

    def __init__(self, archive: Archive) -> None:
        self.screenings, self.confirmations = deque[float](maxlen=9), deque[float](maxlen=3)
        latest = "WHERE mode = 'confirm' AND machine = ? ORDER BY number DESC LIMIT 3"
        for evaluation in archive.store.select(Evaluation, latest, archive.store.get("machine")):
            self.note("confirm", evaluation.result)

    def note(self, mode: Mode, result: Result) -> None:
        if result.status == "ok" and mode in ("screen", "confirm"):
            (self.screenings if mode == "screen" else self.confirmations).append(result.seconds)

    @property
    def screening(self) -> float:
        return median(self.screenings or [1.0])

    @property
    def confirmation(self) -> float:
        """A loser's is cut short, so the longest counts."""
        least, most = FIRST_CONFIRMATION
        guess = min(max(least, SCREENINGS * min(self.screenings, default=0)), most)
        return max(self.confirmations, default=guess)
