"""The suite's loop: it starts turns on idle workers, ends those that should give way, and keeps count."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from ..executors.pool import NoWorker
from ..executors.sharing import Workers
from ..search.loop import TICK_SECONDS
from ..search.stopping import BUDGET_SPENT
from . import allocation
from .allocation import Grant, Holding, State
from .limits import Limits
from .member import Task
from .standing import standing
from .turn import Turn

CLOSING_SECONDS = 1.5  # For the judges to end, and the table to be printed.
STOP_SECONDS = 10.0  # The longest wait for turns that have been cut off.
Watch = Callable[[State, Sequence[Task]], None]
log = logging.getLogger("evolve")


class Loop:
    def __init__(
        self, tasks: list[Task], workers: Workers, limits: Limits, options: Mapping[str, Any], started: float
    ) -> None:
        """Each search gets the `options`. The budget counts from `started`, a reading of `time.monotonic`."""
        self.tasks, self.workers, self.limits, self.options = tasks, workers, limits, options
        self.started, self.keys = started, workers.keys()
        self.turns: dict[Task, Turn] = {}
        self._start_ups: list[float] = []
        self._replies_are_slow = False  # They outlast a first turn, which then evaluates only the seeds.

    def run(self, on_progress: Watch) -> str:
        """Give turns until a limit is reached, and return which."""
        try:
            while True:
                self._collect()
                on_progress(state := self.snapshot(), self.tasks)
                if state.seconds_left < CLOSING_SECONDS:
                    return BUDGET_SPENT
                if self._start_one(state):
                    continue
                if not self.turns:
                    return BUDGET_SPENT if state.waiting else self.limits.why_none_is_left(self.tasks)
                self._review(state)
                wait([turn.future for turn in self.turns.values()], TICK_SECONDS, FIRST_COMPLETED)
        finally:
            for turn in self.turns.values():
                turn.cut_off()
            wait([turn.future for turn in self.turns.values()], STOP_SECONDS)
            self._collect(are_whole=False)

    def snapshot(self) -> State:
        self.keys = self.workers.keys()
        for task, turn in self.turns.items():
            task.standing = turn.standing
        can_pay = self.limits.can_pay(self.tasks, self.turns)
        waiting = [
            task
            for task in self.tasks
            if not (task in self.turns or task.member.error)
            and (task.has_backlog or (can_pay and self.limits.lets_propose(task)))
        ]
        useless = [key for key in self._idle() if waiting and all(key in task.failed_on for task in waiting)]
        return State(
            elapsed=time.monotonic() - self.started,
            budget=self.limits.seconds,
            waiting=tuple(task.prospect() for task in waiting),
            running=tuple(self._holding(task) for task in self.turns),
            workers=len(self.keys) - len(useless),
            start_up=median(self._start_ups[-9:] or [State.start_up]),
        )

    def _holding(self, task: Task) -> Holding:
        turn = self.turns[task]
        seconds = task.member.seconds + turn.elapsed * len(turn.keys)
        prospect = replace(task.prospect(), seconds=seconds, has_backlog=False)
        return Holding(prospect, len(turn.keys), turn.is_ending)

    def _idle(self) -> list[str]:
        taken = {key for turn in self.turns.values() for key in turn.keys}
        return [key for key in self.keys if key not in taken]

    def _start_one(self, state: State) -> bool:
        idle = self._idle()
        barred = {task.name for task in self.tasks if task.failed_on.issuperset(idle)}
        if not (grant := allocation.next_turn(state, barred)):
            return False
        task = next(task for task in self.tasks if task.name == grant.name)
        idle.sort(key=lambda key: (key in task.failed_on, key != task.standing.home))
        self._start(task, grant, idle[: grant.workers])
        return True

    def _start(self, task: Task, grant: Grant, keys: list[str]) -> None:
        limits = self.limits.for_turn(task, grant, self.tasks, self.turns, len(keys) / len(self.keys))
        if self._replies_are_slow and task.is_new:
            limits["iterations"] = 0
        survey = partial(standing, worth=task.standing.worth, last_before=task.member.last_before)
        turn = Turn(grant, keys, limits, survey, task.standing)
        turn.start(task.folder, self.workers, self.options)
        self.turns[task] = turn

    def _review(self, state: State) -> None:
        """At most one turn is ended at a time, since that changes the state."""
        for (task, turn), holding in zip(self.turns.items(), state.running, strict=True):
            is_late = turn.elapsed > turn.grant.first_result_by and turn.waits_for_seeds
            if is_late and allocation.holds_others_up(state, holding):
                turn.cut_off()
            if turn.is_ending:
                continue
            has_had_its_time = turn.elapsed > turn.grant.at_least and allocation.gives_way(state, holding)
            if has_had_its_time or self.limits.is_stale(task):
                turn.is_ending = True
                return

    def _collect(self, are_whole: bool = True) -> None:
        for task, turn in [pair for pair in self.turns.items() if pair[1].future.done()]:
            del self.turns[task]
            error = turn.future.exception()
            if isinstance(error, NoWorker):  # Others' jobs hold the GPUs, which is no fault of the task's.
                if are_whole and not self.turns:
                    raise error
                continue
            task.record(turn, is_whole=are_whole)
            if turn.state:
                self._start_ups.append(turn.state.durations.start_up)
                self._replies_are_slow |= turn.state.supply.pending
            if error:
                task.fail(error, turn.keys, may_retry=len(turn.keys) < len(self.keys))
            elif are_whole:
                log.info(f"{task.name}: {task.outcome()}, after {turn.elapsed:.0f} s.")
            for each in self.tasks:
                if each not in self.turns:
                    each.take_late_replies()
