"""Which inputs a screening shares with those before it."""

import pytest
import torch

from evolve.evaluator.judge import kept_trials
from evolve.evaluator.task import Form
from evolve.evaluator.tasks.vectorsum import VectorSum

CASE = {"size": 1000}


@pytest.fixture
def task(monkeypatch):
    monkeypatch.setattr(kept_trials, "SLOW_SECONDS", 0)
    return VectorSum(torch.device("cpu"))


def shared(kept):
    """How many of one program's three inputs the next one gets too. Neither may get one twice."""
    one, other = ([supply(CASE) for _ in range(3)] for supply in map(kept.supply, ("a = 1", "a = 2")))
    assert len({trial.answer().item() for trial in one}) == len({t.answer().item() for t in other}) == 3
    return len(set(one) & set(other))


def test_slow_inputs_go_to_each_program_once(task):
    assert shared(kept := kept_trials.KeptTrials(task)) == 3
    assert kept.supply("a = 1") is None


def test_quick_inputs_are_not_kept(task, monkeypatch):
    monkeypatch.setattr(kept_trials, "SLOW_SECONDS", 1000)
    assert shared(kept_trials.KeptTrials(task)) == 0


def test_only_as_many_are_kept_as_there_is_room_for(task, monkeypatch):
    monkeypatch.setattr(kept_trials, "CPU_BYTES", 40_000)
    assert shared(kept_trials.KeptTrials(task)) == 2
    (kept := kept_trials.KeptTrials(task)).give_up()
    assert shared(kept) == 0


def test_an_input_that_the_reference_changes_is_not_shared(task, monkeypatch):
    monkeypatch.setattr(task, "form", lambda _: Form(updated=frozenset({0})))
    assert shared(kept_trials.KeptTrials(task)) == 0
