"""The loop on a made-up clock, with cards whose jobs take as long as those of the slowest tasks."""

import re
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from synthetic import BRIEF, CARD, timed

from evolve.cli import progress
from evolve.evaluator.protocol import Comparison, Result
from evolve.proposers.tuner.proposer import Tuner
from evolve.search import budget, loop
from evolve.settings import Settings
from evolve.storage.records import Candidate, Evaluation

KNOB = "K = 0  # knob: " + ", ".join(map(str, range(12))) + "\n"
FAST_CARD = replace(CARD, uuid="1", baseline_us=50.0, floor_us=37.5)
START_UP = 8


class Cards:
    """An executor. A program takes `SHARE` of the baseline's time, less 1% for each step of `K`."""

    brief = BRIEF

    def __init__(self, capacity, screening, confirmation, cards=(CARD,), events=()):
        self.capacity, self.cards, self.events = capacity, list(cards), list(events)
        self.seconds = {"screen": screening, "confirm": confirmation, "sanitize": 3, "profile": 3}
        self.now, self.ready, self.jobs, self.count = START_UP, 0, {}, 0

    @property
    def machine(self):
        return self.cards[0]

    def submit(self, job):
        self.count += 1
        card = self.cards[self.count % len(self.cards)] if job.mode == "screen" else self.machine
        seconds = self.seconds[job.mode] + (90 if "load_inline(" in job.source else 0)
        ours, theirs = (source and self.time(source, card) for source in (job.source, job.rival))
        comparison = theirs and Comparison("faster" if ours < theirs else "slower", theirs, 1 - ours / theirs)
        result = timed(ours, baseline_us=card.baseline_us, comparison=comparison, error_us=0.1)
        result = Result("wrong", "no") if f"FAILS = {job.mode!r}" in job.source else result
        end = max(self.now, self.ready) + seconds
        self.jobs[future := Future()] = end, replace(result, seconds=seconds, machine=card)
        return future

    def time(self, source, card):
        share, step = (re.search(f"{name} = ([\\d.]+)", source) for name in ("SHARE", "K"))
        return card.baseline_us * float(share[1]) * (1 - (int(step[1]) if step else 0) / 100)

    def abandon(self):
        self.jobs, self.ready = {}, self.now + START_UP

    def wait(self, futures, seconds, _):
        if not any(future.done() for future in futures):
            self.now += seconds
        assert self.now < 1000
        while self.events and self.events[0][0] <= self.now:
            vars(self).update(self.events.pop(0)[1])
        for future in [future for future, (end, _) in self.jobs.items() if end <= self.now]:
            future.set_result(self.jobs.pop(future)[1])


@pytest.fixture
def search(archive, monkeypatch):
    archive.store.execute("PRAGMA synchronous = OFF")

    def run(cards, seeds, tuner=True, **settings):
        for module in (loop, budget):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: cards.now))
        monkeypatch.setattr(loop, "wait", cards.wait)
        monkeypatch.setattr(loop, "TICK", 0.5)
        monkeypatch.setattr(loop, "LONG_TICK", 0.25)
        for number, source in enumerate(seeds):
            archive.add(source, "seed", f"seed{number}.py")
        limits = budget.Budget(Settings(**settings), 0)
        return loop.Loop(archive, cards, [Tuner(archive, 0)] * tuner, limits, lambda _: None).run()

    return run


def seeds(*shares, knob=KNOB):
    return [f"SHARE = {share}\n{knob}" for share in shares]


def done(archive, mode):
    return archive.store.select(Evaluation, "WHERE mode = ? ORDER BY number", mode)


@pytest.mark.parametrize(
    ("capacity", "screening", "confirmation"), [(1, 1, 5), (1, 3, 12), (1, 5, 20), (3, 5, 20), (2, 4, 7)]
)
def test_a_minute_goes_to_the_best_seed_and_ends_in_time(archive, search, capacity, screening, confirmation):
    cards = Cards(capacity, screening, confirmation)
    assert search(cards, seeds(3, 2, 1.5, 0.8), budget=60) == loop.SPENT
    confirmed = [archive.candidate(each.candidate) for each in done(archive, "confirm")]
    assert {archive.lineage(each)[0].note for each in confirmed} == {"seed3.py"}
    assert len(confirmed) * confirmation <= 25 and 50 <= cards.now <= 66
    assert archive.leader().score == min(c.score or 9 for c in archive.store.select(Candidate))
    assert done(archive, "sanitize")[-1].candidate == archive.leader().id


def test_the_seeds_are_worth_a_little_overtime(archive, search):
    cards = Cards(1, 5, 15)
    search(cards, seeds(7, 6, 5, 4, 3, 2, 1), budget=60)
    assert archive.leader().note == "seed6.py" and cards.now <= 66


@pytest.mark.parametrize("capacity", [1, 3])
def test_a_slow_build_holds_up_neither_the_other_seeds_nor_the_end(archive, search, capacity):
    cards = Cards(capacity, 2, 8)
    search(cards, ["SHARE = 0.5\nload_inline()\n", *seeds(2, 0.9)], budget=60)
    line = archive.lineage(archive.leader())
    assert line[0].note == "seed2.py" and (len(line) > 1) == (capacity > 1) and cards.now <= 64
    assert "There was no time for seed0.py" in progress.summary(archive)


@pytest.mark.parametrize("mode", ["confirm", "sanitize"])
def test_where_the_fastest_fails_late_the_next_is_crowned_however_late(archive, search, mode):
    search(Cards(1, 5, 20), [*seeds(0.9, knob=""), f"SHARE = 0.5\nFAILS = {mode!r}\n"], budget=45)
    assert archive.leader().note == "seed0.py"


@pytest.mark.parametrize(("share", "words"), [(1.2, "slower"), (0.998, "within the noise"), (0.99, None)])
def test_the_summary_says_when_there_is_no_gain(archive, search, share, words):
    search(Cards(1, 1, 5), seeds(share, knob=""))
    summary = progress.summary(archive)
    assert ("no gain over torch.sum" in summary and words in summary) if words else "no gain" not in summary


def test_each_result_is_taken_against_its_own_card_and_the_finalists_meet_on_one(archive, search):
    why = search(Cards(2, 1, 5, (CARD, FAST_CARD)), seeds(0.9), target=60)
    candidates = archive.store.select(Candidate)
    assert "nothing left" in why and {archive.timed_on(each).uuid for each in candidates} == {"0", "1"}
    for each in candidates:
        assert archive.time_at_home(each) == pytest.approx(90 * (1 - each.knobs["K"] / 100))
    assert {archive.calibration(each.machine) is archive.machine for each in done(archive, "confirm")} == {
        True
    }
    assert archive.leader().knobs == {"K": 11}


def test_a_run_waits_for_a_card_and_times_its_leader_again_on_the_new_home(archive, search, caplog):
    caplog.set_level("INFO", "evolve")
    lost, joined = (17, {"capacity": 0}), (100, {"capacity": 1, "cards": [FAST_CARD]})
    search(Cards(1, 1, 5, events=[lost, joined]), seeds(0.9), iterations=11)
    assert archive.counts() == {"ok": 12} and caplog.text.count("is timed again") == 1
    first, again, *_ = done(archive, "confirm")
    assert (again.candidate, again.rival, again.result.time_us) == (first.candidate, None, 45)
    assert archive.machine == archive.timed_on(archive.leader()) == FAST_CARD


def test_a_time_from_an_earlier_card_is_neither_a_target_nor_held_to_the_new_floor(archive, search):
    search(Cards(1, 1, 5), seeds(0.9, knob=""))
    target = budget.Budget(Settings(target=95), 0)
    assert target.on_target(archive)
    archive.move_to(replace(CARD, name="Other GPU", baseline_us=200.0, floor_us=150.0), BRIEF)
    assert not target.on_target(archive)
    for words in (progress.summary(archive), progress._best(archive)):
        assert "Mock GPU" in words and "20.0% above the floor" in words


@pytest.mark.parametrize("end", [KeyboardInterrupt, SystemExit], ids=["Ctrl-C", "a kill"])
def test_quick_results_share_a_commit_and_none_is_lost_meanwhile(archive, search, end):
    cards = Cards(1, 0.1, 5)
    wait = cards.wait

    def wait_until_the_third_job(*arguments):
        if cards.count == 3:
            assert archive.counts() == {"queued": 6}
            raise end
        wait(*arguments)

    cards.wait = wait_until_the_third_job
    with pytest.raises(end):
        search(cards, seeds(6, 5, 4, 3, 2, 1, knob=""))
    assert len(done(archive, "screen")) == (2 if end is KeyboardInterrupt else 0)
    search(later := Cards(1, 0.2, 5), [])
    assert [each.result.seconds for each in done(archive, "screen")] == [0.1] * 2 + [0.2] * 4
    assert later.count == 4 + 3 and not list(archive.store.folder.glob("*.json"))
