"""The tuner on a real archive, with made-up times."""

import itertools
import random
from collections import Counter

import pytest
from synthetic import confirm, screen, timed

from benchmarks.system import scale
from evolve.evaluator.protocol import Comparison, Result
from evolve.programs import program
from evolve.proposers.tuner.proposer import FIRST_TRIALS, Tuner
from evolve.proposers.tuner.sampling import Grid
from evolve.settings import Settings
from evolve.storage.records import Candidate

SMALL = 'A = 1  # knob: 1, 2, 4\nB = ""  # knob: "", "x"\n'
LARGE = "".join(f"{name} = 0  # knob: 0, 1, 2, 3, 4, 5, 6, 7\n" for name in "ABC")


def drain(archive, time_of):
    for candidate in archive.queue():
        time_us = time_of(candidate)
        archive.record(candidate, "screen", timed(time_us) if time_us else Result("crashed", "too large"))


def tune(archive, time_of, proposals, seed=0):
    tuner = Tuner(archive, Settings(random_seed=seed))
    drain(archive, time_of)
    for _ in range(proposals):
        if not tuner.propose():
            break
        drain(archive, time_of)
    return tuner


def test_each_setting_is_tried_once_even_across_a_resume_and_past_failures(archive):
    archive.add(SMALL, "seed", "")
    tune(archive, lambda c: c.knobs["A"] < 4 and 80, 2)
    tuner = tune(archive, lambda c: c.knobs["A"] < 4 and 80, 100)
    candidates = archive.store.select(Candidate)
    assert len({c.knobs_json for c in candidates}) == len(candidates) == 6 and tuner.stuck


def test_settings_in_the_queue_are_not_proposed_again(archive):
    archive.add(SMALL, "seed", "")
    tuner = tune(archive, lambda _: 80, 0)
    while tuner.propose():
        pass
    assert [c.status for c in archive.store.select(Candidate, "WHERE origin = 'tuner'")] == ["queued"] * 5


def test_it_finds_the_bottom_of_a_bowl_in_a_sixth_of_the_grid(archive):
    archive.add(LARGE, "seed", "")
    tune(archive, lambda c: 70 + sum((value - 5) ** 2 for value in c.knobs.values()), 85)
    assert archive.population.elites()[0].score == 0.7


def test_a_slow_newcomer_gets_a_few_trials_and_the_front_gets_the_rest(archive):
    fast, slow, hopeless = (archive.add(f"{LARGE}kind = {n}\n", "seed", "") for n in range(3))
    times = {fast.structure: 80, slow.structure: 120, hopeless.structure: 900}
    tune(archive, lambda c: times[c.structure], 30)
    trials = Counter(c.structure for c in archive.store.select(Candidate, "WHERE origin = 'tuner'"))
    assert FIRST_TRIALS <= trials[slow.structure] <= FIRST_TRIALS + 1 and not trials[hopeless.structure]


def test_a_variant_belongs_to_its_parents_structure_however_that_was_named(archive):
    """Or the parent would stay a newcomer, and get every trial."""
    archive.add(SMALL, "seed", "")
    archive.store.execute("UPDATE candidates SET structure = 'named elsewhere'")
    tune(archive, lambda _: 80, 3)
    assert archive.store.rows("SELECT id, tried FROM structures") == [("named elsewhere", 4)]


@pytest.mark.parametrize("when", ["screen", "confirm"])
def test_a_kernel_that_is_rejected_with_a_time_gets_no_trials(archive, when):
    honest, writer = (archive.add(f"{LARGE}kind = {n}\n", "seed", "") for n in range(2))
    screen(archive, honest, 90)
    if when == "confirm":
        screen(archive, writer, 40)
    archive.record(writer, when, timed(40, status="rejected", reason="writes into its input"))
    tune(archive, lambda _: 90, 10)
    trials = Counter(c.structure for c in archive.candidates() if c.origin == "tuner")
    assert trials == {honest.structure: 10}
    assert (archive.candidate(writer.id).time_us, archive.candidate(writer.id).score) == (40, None)


@pytest.mark.parametrize("how", ["in the sanitizer", "as a rival"])
def test_the_sampler_forgets_the_time_of_a_setting_that_fails_later(archive, how):
    seed = archive.add(LARGE, "seed", "")
    tuner = tune(archive, lambda c: 40 if c.id == seed.id else 90, 3)
    confirm(archive, seed, 40)

    def best_known():
        assert tuner.propose()
        return min(trial.value for trial in tuner.subjects[seed.structure].family.trials)

    assert best_known() == 0.4
    if how == "as a rival":
        failed = Comparison("rival_failed", rival_status="wrong", rival_reason="a race")
        archive.record(archive.candidates()[1], "confirm", timed(90, comparison=failed), seed)
    else:
        archive.record(seed, "sanitize", Result("wrong", "reads past the end"))
    assert best_known() == 0.9


def test_the_last_free_setting_of_a_large_grid_is_found():
    grid = Grid(program.knobs(LARGE + LARGE.lower()[: 2 * len(LARGE) // 3]))
    taken = set(itertools.product(range(8), repeat=5)) - {(7, 0, 7, 0, 7)}
    assert grid.free_near((0,) * 5, taken, random.Random(0)) == (7, 0, 7, 0, 7)


@pytest.mark.parametrize("shape", scale.SHAPES)
def test_a_step_reads_no_more_of_a_larger_archive(tmp_path, shape):
    """Counted in SQLite's instructions."""
    run, work = scale.Grown.found(tmp_path), []
    run.store.execute("PRAGMA synchronous = OFF")
    for size in (260, 780):
        run.grow(shape, size)
        run.tuner_step()
        run.store._db.set_progress_handler(lambda size=size: work.append(size), 10)
        for _ in range(8):
            run.tuner_step()
            run.llm_step()
        run.store._db.set_progress_handler(None, 0)
    assert 0 < work.count(780) < 1.2 * work.count(260)
