"""Which idea gets the next reply, and by which operator, on made-up results."""

import random
from dataclasses import replace

import pytest
from driving import SUM, fenced
from synthetic import BRIEF, CARD, timed

from benchmarks.search import selection_rules
from benchmarks.search.simulated_model import LANDSCAPES, SimulatedModel
from evolve.evaluator.protocol import Result
from evolve.proposers.agent import Study
from evolve.settings import Settings

TRITON = f"{SUM}\n@triton.jit\ndef kernel(): ...\n"


@pytest.fixture
def study(archive):
    """Two seeds that only call PyTorch, at 100 and 90 µs, over a floor of 20 µs."""
    archive.move_to(replace(CARD, uuid="1", floor_us=20.0), BRIEF)
    for name, time_us in (("eager", 100), ("compiled", 90)):
        archive.record(archive.add(f"{SUM}{name} = 1\n", "seed", name), "screen", timed(time_us))
    return Study(archive, Settings(random_seed=0))


def answer(study, ticket, outcome, idea="An idea."):
    """The `outcome` is a time, or an error."""
    child = study.tell(ticket.id, fenced(f"{TRITON}{ticket.id} = 1\n", idea))
    study.archive.record(
        child, "screen", Result("wrong", outcome) if type(outcome) is str else timed(outcome)
    )
    return study.archive.candidate(child.id)


def asked(study):
    ticket = study.ask()
    return ticket.operator, ticket.parent


def test_plain_seeds_are_only_rewritten_and_open_prompts_differ(study):
    tickets = [study.ask() for _ in range(5)]
    assert {(each.operator, study.archive.candidate(each.parent).note, each.others) for each in tickets} == {
        ("rewrite", "compiled", "")
    }
    assert len({each.prompt for each in tickets}) == 5


def test_a_plain_seed_is_no_second_parent(study):
    kernel = answer(study, study.ask(), 80)
    assert {(each.parent, each.others) for each in (study.ask() for _ in range(12))} == {(kernel.id, "")}


def test_an_idea_is_edited_while_it_gains_and_rewritten_once_it_stalls(study):
    first = answer(study, study.ask(), 70)
    second = answer(study, ticket := study.ask(), 60)
    assert (ticket.operator, second.parent, second.idea) == ("edit", first.id, first.idea)
    barely = answer(study, ticket := study.ask(), 59.8)
    assert (ticket.operator, ticket.parent) == ("edit", second.id)
    other = answer(study, ticket := study.ask(), 200)
    assert (ticket.operator, ticket.parent, other.idea) == ("rewrite", barely.id, other.number)


def test_a_slower_first_attempt_gets_an_edit_but_not_many(study):
    slower = answer(study, study.ask(), 100)
    ticket = study.ask()
    assert (ticket.operator, ticket.parent) == ("edit", slower.id) and "once it is polished" in ticket.prompt
    assert [study.ask().parent for _ in range(10)].count(slower.id) <= 2


@pytest.mark.parametrize(("floor_us", "is_edited"), [(20.0, True), (85.0, False)])
def test_near_the_floor_a_slower_attempt_has_less_to_hope_for(study, floor_us, is_edited):
    study.archive.move_to(replace(CARD, uuid="2", floor_us=floor_us), BRIEF)
    slower = answer(study, study.ask(), 100)
    assert (asked(study) == ("edit", slower.id)) == is_edited


def test_a_repair_carries_its_idea_on_and_stands_for_it_in_the_history(study):
    broken = answer(study, study.ask(), "the tail is wrong", "Fuse the norm.")
    answer(study, study.ask(), "all NaN", "Mask the tail.")
    ticket = study.ask()
    assert "Fuse the norm." in ticket.prompt and "What has been tried" not in ticket.prompt
    assert answer(study, ticket, 70, "Add epsilon.").idea == broken.idea
    prompt = study.ask().prompt
    assert "Fuse the norm. | Repaired: Add epsilon. => 70.00 µs" in prompt and "=> wrong" not in prompt


def test_a_repair_that_leaves_the_same_error_is_the_last(study):
    answer(study, study.ask(), "the tail is wrong")
    answer(study, ticket := study.ask(), "the tail is wrong")
    assert (ticket.operator, study.ask().operator) == ("repair", "rewrite")


def test_a_failed_seed_is_not_repaired_while_another_has_passed(study):
    study.archive.record(study.archive.add(TRITON, "seed", "x"), "screen", Result("compile_error", "no nvcc"))
    assert study.ask().operator == "rewrite"


def test_a_failed_edit_is_dropped_once_its_parent_is_overtaken(study):
    answer(study, study.ask(), 70)
    edit, rewrite = study.ask(), study.ask()
    answer(study, edit, "the tail is wrong")
    faster = answer(study, rewrite, 50)
    assert asked(study) == ("edit", faster.id)


def test_a_kernel_that_fails_a_later_check_is_repaired(study):
    fast = answer(study, study.ask(), 50)
    study.archive.record(fast, "sanitize", Result("wrong", "reads past the end"))
    ticket = study.ask()
    assert (ticket.operator, ticket.parent) == ("repair", fast.id) and "reads past the end" in ticket.prompt


@pytest.mark.parametrize("rule", selection_rules.RULES)
def test_the_comparison_of_rules_drives_each_one_to_a_gain(tmp_path, rule):
    search = selection_rules.Search(tmp_path, SimulatedModel(LANDSCAPES["plain"], "0"))
    gains = search.gains(selection_rules.RULES[rule](), 12, 4, random.Random(0))
    assert len(gains) == 12 and 0 <= gains[0] < gains[-1]


def test_before_any_time_every_prompt_starts_from_the_first_plain_seed_and_differs(archive):
    for name in ("eager", "compiled"):
        archive.add(f"{SUM}{name} = 1\n", "seed", name)
    archive.move_to(replace(CARD, uuid="1"), BRIEF)
    study = Study(archive, Settings(random_seed=0))
    tickets = [study.ask() for _ in range(5)]
    assert {archive.candidate(each.parent).note for each in tickets} == {"eager"}
    assert len({each.prompt for each in tickets}) == 5
