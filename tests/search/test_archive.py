"""Who leads, and who lives: the archive, promotion and the population, on made-up results."""

import sqlite3
from dataclasses import replace

import pytest
from synthetic import BRIEF, CARD, timed

from evolve.evaluator.protocol import Comparison, Result, UsageError
from evolve.programs import program
from evolve.search.promotion import Promotion
from evolve.search.snapshot import EvalRequest
from evolve.storage.store import Store


def screened(archive, source, time_us, origin="seed", parent=None):
    candidate = archive.add(source, origin, "", parent)
    archive.record(candidate, "screen", timed(time_us))
    return archive.candidate(candidate.id)


def confirm(promotion, time_us, verdict=None, **more):
    request = promotion.lead().confirmation
    promotion.record(request, timed(time_us, True, comparison=verdict and Comparison(verdict, **more)))
    return request


@pytest.fixture
def promotion(archive):
    return Promotion(archive)


def test_the_first_leader_is_the_earliest_that_is_not_clearly_slower_than_the_fastest(archive, promotion):
    _, second, _ = (screened(archive, f"a = {n}", time_us) for n, time_us in enumerate((90, 80, 79.8)))
    assert promotion.lead().confirmation.candidate.id == second.id


def test_a_lucky_screening_does_not_lead_and_is_not_tried_twice(archive, promotion):
    first = screened(archive, "a = 1", 80)
    confirm(promotion, 80)
    lucky = screened(archive, "a = 2", 70)
    assert confirm(promotion, 79.5, "too_close").rival.id == first.id
    assert archive.leader().id == first.id and promotion.lead().confirmation is None
    assert archive.candidate(lucky.id).time_us == 79.5
    assert (archive.store.folder / "best.py").read_text() == "a = 1"


def test_a_gain_within_the_margin_is_not_worth_a_confirmation(archive, promotion):
    screened(archive, "a = 1", 80)
    confirm(promotion, 80)
    screened(archive, "a = 2", 79.9)
    assert promotion.lead().confirmation is None


@pytest.mark.parametrize("wins_tie", [True, False])
def test_a_tie_with_a_cheaper_launch_gets_one_confirmation_and_may_lead(archive, promotion, wins_tie):
    first = screened(archive, "a = 1", 80)
    promotion.record(promotion.lead().confirmation, timed(80, True, host_us=60.0))
    for source, time_us, host_us in (("b = 1", 80, 55.0), ("c = 1", 81, 20.0), ("d = 1", 80.1, 30.0)):
        archive.record(tied := archive.add(source, "seed", ""), "screen", timed(time_us, host_us=host_us))
    assert confirm(promotion, 80.1, "too_close", wins_tie=wins_tie).candidate.id == tied.id
    assert archive.leader().id == (tied if wins_tie else first).id
    assert promotion.lead().confirmation is None


@pytest.mark.parametrize("how", ["sanitize", "as a rival"])
def test_a_leader_that_fails_later_hands_back_the_lead(archive, promotion, how):
    first = screened(archive, "a = 1", 80)
    confirm(promotion, 80)
    second = screened(archive, "a = 2", 75)
    confirm(promotion, 75, "faster")
    assert (archive.store.folder / "best.py").read_text() == "a = 2"
    if how == "sanitize":
        promotion.record(promotion.lead().sanitizer, Result("wrong", "reads past the end"))
    else:
        third = screened(archive, "a = 3", 70)
        confirm(promotion, 70, "rival_failed", rival_status="wrong", rival_reason="a race")
        assert (promotion.lead().confirmation.candidate.id, promotion.lead().confirmation.rival.id) == (
            third.id,
            first.id,
        )
    assert (archive.leader().id, archive.candidate(second.id).status) == (first.id, "wrong")
    assert (archive.store.folder / "best.py").read_text() == "a = 1"
    assert second.id not in [elite.best for elite in archive.population.elites()]


def test_a_fault_of_the_machine_is_not_the_kernels_and_is_left_for_the_next_command(archive, promotion):
    first = screened(archive, "a = 1", 80)
    promotion.record(EvalRequest(first, "confirm"), Result("infra_error", "throttled"))
    assert promotion.lead().confirmation is None
    assert Promotion(archive).lead().confirmation.candidate.id == first.id
    archive.record(archive.add("a = 2", "seed", ""), "screen", Result("infra_error", "throttled"))
    archive.prepare_search()
    assert len(archive.queue()) == 1


@pytest.mark.parametrize("other", [{"uuid": "other"}, {"versions": {"torch": "9"}}], ids=str)
def test_elsewhere_the_leader_is_timed_again_and_times_are_shares_of_that_baseline(archive, promotion, other):
    first = screened(archive, "a = 1", 80)
    confirm(promotion, 80)
    archive.move_to(replace(CARD, baseline_us=50, **other), BRIEF)
    request = confirm(promotion, 40)
    assert (request.candidate.id, request.rival, archive.leader().time_us) == (first.id, None, 40)
    assert (archive.leader().score, promotion.lead().confirmation) == (0.8, None)


def test_a_program_is_queued_once_unless_a_new_comment_may_fix_it(archive):
    first = archive.add("a = 1  # stream", "seed", "")
    assert archive.add("a=1", "llm", "").reason == f"the same program as {first.id}"
    archive.record(first, "screen", Result("rejected", "the letters"))
    assert archive.add("a = 1  # stream", "llm", "").status == "duplicate"
    assert archive.add("a = 1  # queue", "llm", "").status == "queued"


def test_knob_variants_take_one_place_and_a_cell_keeps_its_fastest(archive):
    source = "K = 0  # knob: " + ", ".join(map(str, range(20)))
    seed = screened(archive, source, 90)
    variants = [
        screened(archive, program.with_knobs(source, {"K": k}), 80 + k, "tuner", seed) for k in range(1, 6)
    ]
    other = screened(archive, "K = '__global__'", 95, "llm", seed)
    assert [elite.best for elite in archive.population.elites()] == [variants[0].id, other.id]
    structure = archive.population.structure(seed.structure)
    assert (structure.tried, structure.untried, structure.stale) == (6, 14, 4)
    later = [screened(archive, f"a = {n}", time_us, "llm", seed) for n, time_us in enumerate((70, 60, 65))]
    assert [elite.best for elite in archive.population.elites()] == [later[1].id, other.id]


def test_a_failed_transaction_leaves_nothing(archive):
    with pytest.raises(KeyboardInterrupt), archive.store.transaction():
        archive.add("a = 1", "seed", "")
        raise KeyboardInterrupt
    assert not archive.queue()


def test_a_full_disk_is_a_clear_error_and_the_archive_still_opens(archive):
    kept = archive.add("a = 1", "seed", "")
    archive.store.execute(f"PRAGMA max_page_count = {archive.store.value('PRAGMA page_count')}")
    with pytest.raises(UsageError, match=r"full.*[Ff]ree some space"):
        archive.add("a = 2", "seed", "x" * 100_000)
    assert Store(archive.store.folder).rows("SELECT id FROM candidates") == [(kept.id,)]


def test_a_program_that_was_edited_is_not_taken_for_the_one_that_was_measured(archive):
    candidate = archive.add("a = 1", "seed", "")
    archive.store.path(candidate.digest).write_text("a = 2")
    with pytest.raises(UsageError, match="has changed"):
        archive.source(candidate)


def test_a_newer_format_says_so(archive):
    sqlite3.connect(archive.store.folder / "archive.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        Store(archive.store.folder)


def test_a_leader_that_was_confirmed_in_a_slow_moment_does_not_draw_every_challenger(archive, promotion):
    screened(archive, "a = 1", 80)
    confirm(promotion, 120)
    screened(archive, "a = 2", 80)
    confirm(promotion, 80, "too_close", rival_us=80)
    screened(archive, "a = 3", 80)
    assert promotion.lead().confirmation is None


def test_confirmations_that_bring_no_gain_are_counted(archive, promotion):
    screened(archive, "a = 0", 80)
    confirm(promotion, 80)
    for n in range(1, 4):
        screened(archive, f"a = {n}", 75)
        confirm(promotion, 80, "too_close", rival_us=80)
    assert promotion.lead().misses == 3


def test_a_confirmation_that_was_under_way_does_not_revive_a_kernel_that_has_failed(archive, promotion):
    first = screened(archive, "a = 1", 80)
    request = promotion.lead().confirmation
    archive.record(first, "sanitize", Result("wrong", "reads past the end"))
    assert not promotion.record(request, timed(80, True))
    assert (archive.leader(), archive.candidate(first.id).status) == (None, "wrong")


def test_after_a_fruitless_confirmation_a_challenger_must_pass_the_bar_beyond_its_noise(archive, promotion):
    screened(archive, "a = 0", 80)
    confirm(promotion, 80)
    for n in (1, 2):
        screened(archive, f"a = {n}", 79.6)
    confirm(promotion, 80, "too_close", rival_us=80)
    assert promotion.lead().confirmation is None
    clear = screened(archive, "a = 3", 79)
    assert promotion.lead().confirmation.candidate.id == clear.id


def test_a_batch_is_seen_at_its_end_and_a_failure_in_it_undoes_only_its_own_step(archive):
    store, other, seen = archive.store, Store(archive.store.folder), []

    def look():
        seen.append(other.rows("SELECT note FROM candidates"))

    with pytest.raises(KeyboardInterrupt), store.batch():
        archive.add("a = 1", "seed", "kept")
        store.on_commit(look)
        look()
        with store.transaction():
            archive.add("a = 2", "seed", "undone")
            store.on_commit(look)
            raise KeyboardInterrupt
    assert seen == [[], [("kept",)]]
