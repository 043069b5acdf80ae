"""The loop on a made-up clock, with GPUs whose jobs take as long as those of the slowest tasks."""

import re
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from synthetic import BRIEF, CARD, timed

from evolve.cli import progress
from evolve.cli.summary import summary
from evolve.evaluator.protocol import Comparison, Result
from evolve.proposers.tuner.proposer import Tuner
from evolve.search import loop
from evolve.search.archive import Archive
from evolve.search.promotion import Promotion
from evolve.search.proposals import Proposals, Proposer
from evolve.search.stopping import BUDGET_SPENT
from evolve.settings import Settings
from evolve.storage.records import Candidate, Evaluation
from evolve.storage.store import Store

KNOB = "K = 0  # knob: " + ", ".join(map(str, range(12))) + "\n"
FAST_CARD = replace(CARD, uuid="1", baseline_us=50.0, floor_us=37.5)
START_UP = 8


class Gpus:
    """An executor. A program takes `SHARE` of the baseline's time, less 1% for each step of `K`."""

    brief, compile_seconds, compiles = BRIEF, 30, 0

    def __init__(self, capacity, screening, confirmation, gpus=(CARD,), events=()):
        self.capacity, self.gpus, self.events = capacity, list(gpus), list(events)
        self.seconds = {"screen": screening, "confirm": confirmation, "sanitize": 3, "profile": 3}
        self.now, self.ready, self.jobs, self.count = START_UP, 0, {}, 0

    @property
    def machine(self):
        return self.gpus[0]

    def submit(self, job):
        self.count += 1
        card = self.gpus[self.count % len(self.gpus)] if job.mode == "screen" else self.machine
        seconds = self.seconds[job.mode] + (90 if "load_inline(" in job.source else 0)
        ours, theirs = (source and self.time(source, card) for source in (job.source, job.rival))
        comparison = theirs and Comparison("faster" if ours < theirs else "slower", theirs, 1 - ours / theirs)
        result = timed(ours, baseline_us=card.baseline_us, comparison=comparison, error_us=0.1)
        if job.with_compiled:
            seconds, self.compiles = seconds + self.compile_seconds, self.compiles + 1
            result = replace(result, compiled_us=0.6 * card.baseline_us)
        result = Result("wrong", "no") if f"FAILS = {job.mode!r}" in job.source else result
        end = max(self.now, self.ready) + seconds
        self.jobs[future := Future()] = end, replace(result, seconds=seconds, machine=card)
        return future

    def time(self, source, card):
        share, step = (re.search(f"{name} = ([\\d.]+)", source) for name in ("SHARE", "K"))
        return card.baseline_us * float(share[1]) * (1 - (int(step[1]) if step else 0) / 100)

    def abandon(self):
        self.jobs, self.ready = {}, self.now + START_UP

    def wait(self, *_):
        self.now = min([self.now + 0.5, *(end for end, _ in self.jobs.values())])
        assert self.now < 1000
        while self.events and self.events[0][0] <= self.now:
            vars(self).update(self.events.pop(0)[1])
        for future in [future for future, (end, _) in self.jobs.items() if end <= self.now]:
            future.set_result(self.jobs.pop(future)[1])


@pytest.fixture
def search(archive, monkeypatch):
    """Runs the loop, and returns why it stopped. Its last lines are left in `search.summary`."""
    archive.store.execute("PRAGMA synchronous = OFF")

    def run(gpus, seeds, proposer=Tuner, **options):
        monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: gpus.now))
        monkeypatch.setattr(loop, "wait", gpus.wait)
        for number, source in enumerate(seeds):
            archive.add(source, "seed", f"seed{number}.py")
        settings, states = Settings(**options), []
        proposals = Proposals([proposer(archive, settings)], settings)
        why = loop.Loop(archive, gpus, proposals, settings, 0).run(states.append)
        run.state, run.summary = states[-1], summary(archive, states[-1], "evolve resume RUN")
        return why

    return run


def test_a_run_with_no_limit_stops_when_it_is_done(archive, search, monkeypatch):
    monkeypatch.setattr("evolve.search.stopping.STALE_PROPOSALS", 20)
    gpus, idle_knob = Gpus(2, 1, 5), f"IDLE = 0  # knob: {', '.join(map(str, range(500)))}\n"
    assert "more tuning is unlikely" in search(gpus, seeds(0.8, knob=idle_knob))
    assert gpus.now < 60 and archive.latest(archive.leader(), "sanitize") and not archive.queue()


def seeds(*shares, knob=KNOB):
    return [f"SHARE = {share}\n{knob}" for share in shares]


def done(archive, mode):
    return archive.store.select(Evaluation, "WHERE mode = ? ORDER BY number", mode)


@pytest.mark.parametrize(
    ("capacity", "screening", "confirmation"), [(1, 1, 5), (1, 3, 12), (1, 5, 20), (3, 5, 20), (2, 4, 7)]
)
def test_a_minute_goes_to_the_best_seed_and_ends_in_time(archive, search, capacity, screening, confirmation):
    gpus = Gpus(capacity, screening, confirmation)
    assert search(gpus, seeds(3, 2, 1.5, 0.8), budget=60) == BUDGET_SPENT
    confirmed = [archive.candidate(each.candidate) for each in done(archive, "confirm")]
    assert {archive.lineage(each)[0].note for each in confirmed} == {"seed3.py"}
    assert len(confirmed) * confirmation <= 25 and 50 <= gpus.now <= 66
    assert archive.leader().score == min(c.score or 9 for c in archive.store.select(Candidate))
    assert done(archive, "sanitize")[-1].candidate == archive.leader().id


def test_the_seeds_are_worth_a_little_overtime(archive, search):
    gpus = Gpus(1, 5, 15)
    search(gpus, seeds(7, 6, 5, 4, 3, 2, 1), budget=60)
    assert archive.leader().note == "seed6.py" and gpus.now <= 66


@pytest.mark.parametrize("capacity", [1, 3])
def test_a_slow_build_holds_up_neither_the_other_seeds_nor_the_end(archive, search, capacity):
    gpus = Gpus(capacity, 2, 8)
    search(gpus, ["SHARE = 0.5\nload_inline()\n", *seeds(2, 0.9)], budget=60)
    line = archive.lineage(archive.leader())
    assert line[0].note == "seed2.py" and (len(line) > 1) == (capacity > 1) and gpus.now <= 66
    assert "There was no time for seed0.py" in search.summary


@pytest.mark.parametrize("mode", ["confirm", "sanitize"])
def test_where_the_fastest_fails_a_second_look_the_next_leads(archive, search, mode):
    search(Gpus(1, 5, 20), [*seeds(0.9, knob=""), f"SHARE = 0.5\nFAILS = {mode!r}\n"], budget=45)
    assert archive.leader().note == "seed0.py" and archive.counts() == {"ok": 1, "wrong": 1}


@pytest.mark.parametrize("mode", ["confirm", "sanitize"])
@pytest.mark.parametrize(("capacity", "screening", "confirmation"), [(1, 0.5, 5), (4, 1, 6), (1, 10, 25)])
def test_a_run_whose_leaders_all_fail_ends_in_time(archive, search, mode, capacity, screening, confirmation):
    gpus, wide = Gpus(capacity, screening, confirmation), KNOB.replace("\n", ", 12, 13, 14, 15, 16, 17\n")
    search(gpus, [f"FAILS = {mode!r}\nSHARE = 0.5\n{wide}"], budget=60)
    assert {each.status for each in done(archive, mode)} <= {"wrong"} and done(archive, "confirm")
    seed_is_owed = mode == "confirm"  # No kernel has been confirmed, so the seed gets its turn however late.
    assert gpus.now <= 60 + max(6, confirmation) + confirmation * seed_is_owed


@pytest.mark.parametrize("confirmation", [15, 25, 40, 55])
@pytest.mark.parametrize("capacity", [1, 3])
def test_a_run_with_slow_candidates_ends_within_one_evaluation(archive, search, capacity, confirmation):
    gpus = Gpus(capacity, 10, confirmation)
    search(gpus, seeds(0.9, 1.0), budget=60)
    assert archive.leader() and gpus.now <= 60 + confirmation


def test_a_faster_kernel_that_is_left_unconfirmed_is_named_and_the_command_confirms_it(archive, search):
    search(Gpus(1, 1, 20), seeds(0.9, knob=""))
    assert "not confirmed" not in search.summary
    faster = archive.add("SHARE = 0.5\n", "agent", "")
    search(Gpus(1, 1, 20), [], budget=20)
    assert f"{faster.id} screened faster, at 50.00 µs, but is not confirmed" in search.summary
    assert "evolve resume RUN --iterations 0" in search.summary and archive.leader().id != faster.id
    search(Gpus(1, 1, 20), [], iterations=0)
    assert archive.leader().id == faster.id and "not confirmed" not in search.summary


@pytest.mark.parametrize(("share", "words"), [(1.2, "slower"), (0.998, "within the noise"), (0.99, None)])
def test_the_summary_says_when_there_is_no_gain(search, share, words):
    search(Gpus(1, 1, 5), seeds(share, knob=""))
    verdict = re.search("no gain over torch.sum: the (?:best|difference) is (.*)[.]", search.summary)
    assert (verdict and verdict[1]) == words


@pytest.mark.parametrize(("budget", "compile_seconds", "is_timed"), [(200, 30, True), (200, 500, False)])
def test_torch_compile_is_timed_once_and_within_the_budget(
    archive, search, budget, compile_seconds, is_timed
):
    archive.move_to(CARD, replace(BRIEF, sources={"reference.py": ""}))
    gpus = Gpus(1, 1, 5)
    gpus.compile_seconds = compile_seconds
    search(gpus, seeds(0.9), budget=budget)
    assert gpus.compiles == 1 and gpus.now <= 1.1 * budget
    assert ("torch.compile takes 60.00 µs" in search.summary) == is_timed
    if is_timed:
        search(gpus, [], iterations=0)
        assert gpus.compiles == 1


def test_a_proposer_needs_only_two_methods(archive, search):
    class Halver(Proposer):
        @property
        def stuck(self):
            return self.made == 3

        def propose(self):
            return not self.stuck and bool(self.archive.add(f"SHARE = {0.4 / 2**self.made}", "halver", ""))

    assert "nothing left" in search(Gpus(2, 1, 5), seeds(0.8, knob=""), Halver)
    assert (archive.leader().origin, archive.leader().time_us) == ("halver", 10)


def test_each_result_is_taken_against_its_own_card_and_the_finalists_meet_on_one(archive, search):
    why = search(Gpus(2, 1, 5, (CARD, FAST_CARD)), seeds(0.9), target=60)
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
    lost, joined = (17, {"capacity": 0}), (100, {"capacity": 1, "gpus": [FAST_CARD]})
    search(Gpus(1, 1, 5, events=[lost, joined]), seeds(0.9), iterations=11)
    assert archive.counts() == {"ok": 12} and caplog.text.count("is timed again") == 1
    first, again, *_ = done(archive, "confirm")
    assert (again.candidate, again.rival, again.result.time_us) == (first.candidate, None, 45)
    assert archive.machine == archive.timed_on(archive.leader()) == FAST_CARD


def test_a_time_from_an_earlier_card_is_neither_a_target_nor_held_to_the_new_floor(archive, search):
    assert search(Gpus(1, 1, 5), seeds(0.9, knob=""), target=95) == "--target is reached"
    archive.move_to(replace(CARD, name="Other GPU", baseline_us=200.0, floor_us=150.0), BRIEF)
    assert Promotion(archive).lead().time_us is None
    for words in (summary(archive, search.state, ""), progress._best(archive)):
        assert "Mock GPU" in words and "20.0% above the floor" in words


def test_each_result_is_committed_before_the_next_job_starts(archive, search):
    gpus, seen = Gpus(1, 0.1, 5), []
    submit = gpus.submit
    gpus.submit = lambda job: (
        seen.append(len(done(Archive(Store(archive.store.folder)), "screen"))) or submit(job)
    )
    search(gpus, seeds(3, 2, 1, knob=""))
    assert seen[:4] == [0, 1, 2, 3]
