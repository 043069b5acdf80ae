"""Which task gets the next turn, for how long, and when it gives way. These are pure functions.

Every task first has one turn. After that, each task's time tends to be in proportion to its `promise`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

UNKNOWN_ROOM = 0.5
LEAST_ROOM = 0.02  # The floor is only an estimate, so a task that has reached it still gets a little time.
LARGE_GAIN, MOST_MOMENTUM = 0.1, 4.0  # A recent gain of this share multiplies the promise by this much.
SWITCH_AT = 1.5  # A task gives way only to one that is this many times as far behind its due.
TURNS_EACH = 4  # A turn is long enough that a task of average promise has at most this many.
USUAL_TURN, SHORTEST_TURN = 10, 3  # In start-ups of a judge.
FIRST_RESULT_SECONDS = 15.0, 300.0  # The least and the most that the first result is waited for.
FINAL_SECONDS = 20.0  # Left at the end, for evaluations that take longer than their run has planned.


@dataclass(frozen=True)
class Prospect:
    """How one task stands."""

    name: str
    worth: float = 1.0
    seconds: float = 0.0  # Of workers' time, so far.
    is_new: bool = False  # It has yet to have a whole turn.
    has_result: bool = True
    room: float | None = None  # The share of its best time that lies above the floor.
    recent_gain: float = 0.0  # The share of its time that the latter half of its search has saved.
    has_backlog: bool = False  # Candidates wait for a screening or a confirmation.


@dataclass(frozen=True)
class Holding:
    """A turn that is under way."""

    task: Prospect
    workers: int = 1
    is_ending: bool = False


@dataclass(frozen=True)
class State:
    """A suite at one moment. A task whose proposers have nothing left is in neither list."""

    elapsed: float
    budget: float
    waiting: tuple[Prospect, ...]
    running: tuple[Holding, ...] = ()
    workers: int = 1
    start_up: float = 5.0  # The seconds that a judge usually takes to start.

    @property
    def seconds_left(self) -> float:
        return self.budget - self.elapsed

    @property
    def idle_workers(self) -> int:
        return self.workers - sum(each.workers for each in self.running)


@dataclass(frozen=True)
class Grant:
    """A turn that is to start. Times are in seconds from its start."""

    name: str
    workers: int
    share: float  # Its part of the tokens and the dollars that are left.
    at_least: float  # It does not give way before this.
    budget: float  # By when its run plans to end.
    first_result_by: float  # A run goes past its budget until it has a result. It is cut off here instead.


def promise(task: Prospect) -> float:
    room = UNKNOWN_ROOM if task.room is None else max(task.room, LEAST_ROOM)
    progress = 1.0 if task.has_backlog else min(task.recent_gain / LARGE_GAIN, 1.0)
    return task.worth * room * (1 + (MOST_MOMENTUM - 1) * progress)


def next_turn(state: State, barred: Collection[str] = ()) -> Grant | None:
    """The turn to start now, if any. The `barred` tasks cannot use the worker that is idle."""
    waiting = _in_line(state)
    task = next((each for each in waiting if each.name not in barred), None)
    if task is None or state.idle_workers < 1:
        return None
    left = state.seconds_left
    usable = max(0.9 * left, left - FINAL_SECONDS)
    tasks_at_once = min(state.workers, len(waiting) + len(state.running))
    fair = usable * tasks_at_once / (len(waiting) + len(state.running))
    at_least = max(USUAL_TURN * state.start_up, fair / TURNS_EACH)
    at_least = min(at_least, max(fair, SHORTEST_TURN * state.start_up))
    budget = _first_budget(state, task, usable) if task.is_new else usable
    least, most = FIRST_RESULT_SECONDS
    return Grant(
        name=task.name,
        workers=math.ceil(state.idle_workers / len(waiting)),
        share=promise(task) / sum(map(promise, waiting)),
        at_least=min(at_least, budget / 2) if task.is_new else at_least,
        budget=budget,
        first_result_by=max(least, min(most, left / 2), 2 * task.seconds),
    )


def gives_way(state: State, turn: Holding) -> bool:
    """Whether a turn that has had its least time should end. Otherwise it goes on, with the same judge."""
    ending = sum(each.is_ending for each in state.running)
    rivals = _in_line(state)[ending:]  # The first in line get the workers of the turns that are ending.
    if rivals and state.idle_workers < 1:
        return rivals[0].is_new or _priority(rivals[0]) > SWITCH_AT * _priority(turn.task)
    can_double = not (state.waiting or ending) and state.idle_workers >= turn.workers
    return can_double and state.seconds_left > 2 * USUAL_TURN * state.start_up


def holds_others_up(state: State, turn: Holding) -> bool:
    """Whether a turn that is past `first_result_by` should be cut off."""
    return not turn.task.has_result and state.idle_workers < 1 and bool(_in_line(state))


def _in_line(state: State) -> list[Prospect]:
    """The waiting tasks that there is still time for, the next one first."""

    def has_time(task: Prospect) -> bool:
        return state.seconds_left > (SHORTEST_TURN * state.start_up if task.has_result else 0)

    return sorted(
        filter(has_time, state.waiting),
        key=lambda task: (not task.is_new, -(task.worth if task.is_new else _priority(task))),
    )


def _priority(task: Prospect) -> float:
    return promise(task) / max(task.seconds, 1.0)


def _first_budget(state: State, task: Prospect, usable: float) -> float:
    """Every new task is left enough for a short turn, and the rest of the time is divided by worth."""
    new = [each for each in state.waiting if each.is_new]
    if len(new) <= state.idle_workers:
        return usable
    total = usable * state.workers
    least = min(total / len(new), SHORTEST_TURN * state.start_up)
    spare = total - least * len(new) if total < math.inf else total
    return min(usable, least + spare * task.worth / sum(each.worth for each in new))
