"""Who gets the next turn. The decisions are pure, so whole nights are played here on a made-up clock."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from evolve.suite import allocation
from evolve.suite.allocation import Holding, Prospect, State

NIGHT = 8 * 3600


def night(*tasks, budget=NIGHT):
    """The seconds and the turns that each task gets on one worker, if none ever changes its prospects."""
    tasks, now, turns = {task.name: replace(task, is_new=True) for task in tasks}, 0.0, Counter()
    while grant := allocation.next_turn(State(now, budget, tuple(tasks.values()))):
        task, took = tasks.pop(grant.name), min(grant.at_least, grant.budget)
        while took < grant.budget:
            turn = Holding(replace(task, seconds=task.seconds + took))
            if allocation.gives_way(State(now + took, budget, tuple(tasks.values()), (turn,)), turn):
                break
            took = min(took + 5, grant.budget)
        tasks[task.name], now = replace(task, seconds=task.seconds + took, is_new=False), now + took
        turns[task.name] += 1
    assert 0.9 * budget <= now <= budget
    return {name: task.seconds for name, task in tasks.items()}, turns


def started(*waiting, **more):
    return allocation.next_turn(State(**{"elapsed": 0, "budget": 600, "waiting": waiting} | more))


@pytest.mark.parametrize(
    ("more", "less"),
    [
        ({"room": 0.8}, {"room": 0.2}),
        ({"worth": 0.4}, {"worth": 0.1}),
        ({"recent_gain": 0.2}, {"recent_gain": 0.0}),
        ({"has_backlog": True}, {}),
    ],
)
def test_time_goes_where_gains_are_left(more, less):
    seconds, _ = night(Prospect("less", **less), Prospect("more", **more), Prospect("other", **less))
    assert 2.5 < seconds["more"] / seconds["less"] < 6.5


def test_a_task_at_its_floor_has_one_turn_and_a_switch_is_rare():
    seconds, turns = night(Prospect("done", room=0.0), *(Prospect(str(n), room=0.6) for n in range(19)))
    assert turns["done"] == 1 and 0 < seconds["done"] < NIGHT / 60
    assert turns.total() * State.start_up < NIGHT / 50


def test_a_short_budget_still_reaches_every_task_even_beside_one_of_great_worth():
    seconds, turns = night(Prospect("large", worth=1000), *(Prospect(str(n)) for n in range(19)), budget=400)
    assert len(turns) == 20 and max(seconds, key=seconds.get) == "large"


def test_new_tasks_come_first_by_worth_and_else_in_order():
    old, (a, b, c) = Prospect("old", worth=99), (Prospect(name, is_new=True) for name in "abc")
    assert started(old, a, b, c).name == "a" and started(old, a, replace(b, worth=2), c).name == "b"
    assert allocation.next_turn(State(0, 600, (old, a, b)), barred={"a"}).name == "b"


def test_the_last_task_keeps_its_judge_and_a_near_tie_does_not_switch():
    turn = Holding(Prospect("on", seconds=1000))
    for rivals, expected in ([], False), ([800], False), ([600], True):
        waiting = tuple(Prospect("rival", seconds=seconds) for seconds in rivals)
        assert allocation.gives_way(State(2000, NIGHT, waiting, (turn,)), turn) is expected


def test_no_judge_is_started_for_the_last_few_seconds_unless_a_task_has_nothing():
    turn, rival = Holding(Prospect("on", seconds=500)), Prospect("rival", seconds=1)
    assert not allocation.gives_way(State(590, 600, (rival,), (turn,)), turn)
    assert started(rival, elapsed=590) is None
    assert started(replace(rival, has_result=False), elapsed=590).budget <= 10


def test_workers_go_one_to_a_task_and_the_spare_ones_are_divided():
    tasks = [Prospect(str(n), is_new=True) for n in range(20)]
    assert started(*tasks, workers=8).workers == 1
    first = started(*tasks[:3], workers=8)
    assert first.workers == 3 and first.budget > 500
    assert started(tasks[2], workers=8, running=(Holding(tasks[0], 3), Holding(tasks[1], 3))).workers == 2
    assert started(tasks[1], running=(Holding(tasks[0]),)) is None


def test_one_waiting_task_ends_only_one_turn():
    a, b = Holding(Prospect("a", seconds=900)), Holding(Prospect("b", seconds=900))
    state = State(900, NIGHT, (Prospect("new", is_new=True),), (a, b), workers=2)
    assert allocation.gives_way(state, b)
    assert not allocation.gives_way(replace(state, running=(replace(a, is_ending=True), b)), b)


def test_a_task_starts_again_to_take_the_workers_that_others_have_left():
    turn = Holding(Prospect("last", seconds=100), workers=2)
    state = State(100, NIGHT, (), (turn,), workers=4)
    assert allocation.gives_way(state, turn)
    assert not allocation.gives_way(replace(state, workers=3), turn)
    assert not allocation.gives_way(replace(state, elapsed=NIGHT - 30), turn)


def test_a_task_with_no_result_is_waited_for_longer_each_time_and_only_others_cut_it_off():
    hung = Prospect("hung", has_result=False)
    assert (
        started(hung, budget=NIGHT).first_result_by == 300 and started(hung, budget=60).first_result_by == 30
    )
    assert started(replace(hung, seconds=900), budget=NIGHT).first_result_by == 1800
    state = State(400, NIGHT, (Prospect("other"),), (turn := Holding(hung),))
    assert allocation.holds_others_up(state, turn)
    assert not allocation.holds_others_up(replace(state, waiting=()), turn)


def test_with_no_limit_on_time_each_task_runs_to_its_end():
    grant = started(*(Prospect(name, is_new=True) for name in "ab"), budget=math.inf)
    assert grant.at_least == grant.budget == math.inf and grant.share == 0.5
