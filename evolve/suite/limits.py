"""What the limits of a run mean for a suite: time, tokens and dollars are shared, and counts are not."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..proposers.llm import proposer as llm
from ..search.stopping import STALE_PROPOSALS
from ..settings import Settings
from .allocation import Grant
from .member import Task
from .standing import CAPS
from .turn import Turn


class Limits:
    def __init__(self, settings: Settings, count: int, shares_concurrency: bool = False) -> None:
        """With no --budget, each of the `count` tasks adds the default of one run."""
        self.settings, self.seconds = settings, settings.budget or count * settings.seconds
        self.asks_model = llm.available(settings) and "llm" in (settings.proposers or ["llm"])
        self._shares_concurrency = shares_concurrency
        self._caps = {name: cap for name in CAPS if self.asks_model and (cap := getattr(settings, name))}
        is_open_ended = settings.has_limit or self.asks_model
        self._patience = settings.patience or (math.inf if is_open_ended else STALE_PROPOSALS)

    def lets_propose(self, task: Task) -> bool:
        is_done = task.member.is_exhausted or task.has_met_own_limit
        return not (is_done or self.is_stale(task) or self._proposals_left(task) == 0)

    def is_stale(self, task: Task) -> bool:
        return task.standing.stale >= self._patience

    def can_pay(self, tasks: Sequence[Task], turns: Mapping[Task, Turn]) -> bool:
        return all(self._unclaimed(name, tasks, turns) > 0 for name in self._caps)

    def for_turn(
        self, task: Task, grant: Grant, tasks: Sequence[Task], turns: Mapping[Task, Turn], part: float
    ) -> dict[str, Any]:
        """The settings that bound a turn which has this `part` of the workers."""
        limits: dict[str, Any] = {
            "budget": grant.budget if grant.budget < math.inf else None,
            "iterations": 0,
            "patience": self.settings.patience,
        }
        if self.lets_propose(task) and self.can_pay(tasks, turns):
            limits["iterations"] = self._proposals_left(task)
            for name in self._caps:
                cap = task.standing.used(name) + grant.share * self._unclaimed(name, tasks, turns)
                limits[name] = max(math.ceil(cap), 1) if name == "max_tokens_total" else cap
        if self._shares_concurrency:
            limits["concurrency"] = max(1, math.floor(self.settings.concurrency * part))
        return limits

    def why_none_is_left(self, tasks: Sequence[Task]) -> str:
        for name, cap in self._caps.items():
            if self._unclaimed(name, tasks, {}) <= 0:
                return f"--{name.replace('_', '-')} {cap:,} is reached"
        return "every task has reached its limits, or has nothing left to try"

    def _proposals_left(self, task: Task) -> int | None:
        allowed = self.settings.iterations
        return None if allowed is None else max(allowed - task.standing.proposals, 0)

    def _unclaimed(self, name: str, tasks: Sequence[Task], turns: Mapping[Task, Turn]) -> float:
        """What is neither spent, nor granted to a turn that is under way."""
        granted = {task: turn.limits.get(name, 0) for task, turn in turns.items()}
        return float(
            self._caps[name] - sum(max(task.standing.used(name), granted.get(task, 0)) for task in tasks)
        )
