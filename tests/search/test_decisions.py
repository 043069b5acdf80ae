"""What runs next and when a search stops, decided from hand-made snapshots."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolve.search.scheduler import next_request, wants_proposals
from evolve.search.snapshot import Durations, EvalRequest, Lead, Snapshot, Supply
from evolve.search.stopping import BUDGET_SPENT, STALE_PROPOSALS, should_abandon, stop_reason
from evolve.storage.records import Candidate


def candidate(id, origin):
    fields = {"parent": None, "note": "", "idea": 0, "ticket": None, "repairs": 0, "created": 0.0}
    return Candidate(number=0, id=id, origin=origin, **fields)


SEED, LEADER, CHALLENGER, WAITING = (
    candidate(*each) for each in (("s", "seed"), ("l", "tuner"), ("c", "tuner"), ("w", "tuner"))
)
SCREEN, SCREEN_SEED = EvalRequest(WAITING, "screen"), EvalRequest(SEED, "screen")
CHALLENGE, FIRST = EvalRequest(CHALLENGER, "confirm", LEADER), EvalRequest(SEED, "confirm")
SANITIZE, PROFILE = EvalRequest(LEADER, "sanitize"), EvalRequest(LEADER, "profile")
LEAD = Lead(LEADER, 80.0, True, True, confirmation=CHALLENGE, sanitizer=SANITIZE, profile=PROFILE)
SETTLED = replace(LEAD, confirmation=None)
UNCONFIRMED = Lead(any_passed=True, confirmation=FIRST)


def at(elapsed, **changes):
    takes = Durations(screening=1, confirmation=5, sanitizer=4, start_up=8)
    return replace(
        Snapshot(elapsed, 100, capacity=2, queue=(WAITING,), lead=LEAD, durations=takes), **changes
    )


NEXT = {
    "a challenger goes before the queue": (at(50), CHALLENGE),
    "but one at a time": (at(50, running={CHALLENGE: 49}), SCREEN),
    "and not right after another": (at(50, last_finished={"confirm": 41}), SCREEN),
    "each miss doubles that pause": (
        at(50, last_finished={"confirm": 35}, lead=replace(LEAD, misses=1)),
        SCREEN,
    ),
    "unless the GPU would be idle": (at(50, last_finished={"confirm": 49}, queue=()), CHALLENGE),
    "the seeds go before the first confirmation": (at(20, queue=(SEED,), lead=UNCONFIRMED), SCREEN_SEED),
    "but not for ever": (at(40, queue=(SEED,), lead=UNCONFIRMED), FIRST),
    "near the end, the final confirmation will do": (at(85), SCREEN),
    "except with a target": (at(85, target_us=70), CHALLENGE),
    "a new structure is sanitized early": (at(50, lead=replace(LEAD, new_structure=True)), SANITIZE),
    "a model gets the leader's counters": (at(50, lead=SETTLED, supply=Supply(uses_model=True)), PROFILE),
    "the tuner does not": (at(50, lead=SETTLED), SCREEN),
    "nothing starts without room": (at(50, capacity=1, running={SCREEN: 49}), None),
    "the final steps wait for the screenings": (at(92, running={SCREEN: 91}), None),
    "then confirm": (at(92), CHALLENGE),
    "unless three in a row were no gain": (at(95, lead=replace(LEAD, misses=3)), SANITIZE),
    "then sanitize": (at(98, lead=SETTLED), SANITIZE),
    "in the overtime too": (at(105), SANITIZE),
    "but not past it": (at(107), None),
    "a first leader is confirmed however late": (at(500, lead=UNCONFIRMED), FIRST),
    "but not a successor": (at(101, lead=replace(UNCONFIRMED, ever_confirmed=True)), None),
    "seeds run however late until one passes": (at(500, queue=(SEED,), lead=Lead()), SCREEN_SEED),
    "a broken machine gets nothing": (at(50, fault="broken", machine_is_broken=True), None),
}


@pytest.mark.parametrize(("state", "expected"), NEXT.values(), ids=NEXT)
def test_what_runs_next(state, expected):
    assert next_request(state) == expected


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (at(89), None),
        (at(91), BUDGET_SPENT),
        (at(91, lead=SETTLED), None),
        (at(91, queue=(SEED,)), None),
        (at(91, queue=(SEED,), slow_builds={"s"}), BUDGET_SPENT),
        (at(50, target_us=80), "--target is reached"),
        (at(50, target_us=80, lead=replace(LEAD, time_us=None)), None),
        (at(50, supply=Supply(limit_reached="enough")), None),
        (at(50, queue=(), supply=Supply(limit_reached="enough", pending=True)), None),
        (at(50, queue=(), supply=Supply(limit_reached="enough")), "enough"),
        (at(50, queue=(), supply=Supply(exhausted=True)), "the proposers have nothing left to try"),
        (at(80, abandoned=True), BUDGET_SPENT),
        (at(50, fault="no credit"), "no credit"),
    ],
)
def test_when_the_search_stops(state, reason):
    assert stop_reason(state) == reason


def test_with_no_limit_and_no_model_a_search_ends_once_tuning_stops_gaining():
    stale = Supply(made=STALE_PROPOSALS + 40, made_at_gain=40)
    done = Snapshot(100, 300, has_limit=False, lead=SETTLED, supply=stale)
    assert f"the last {STALE_PROPOSALS} settings brought no gain" in stop_reason(done)
    assert next_request(done) == SANITIZE and not wants_proposals(done)
    for change in (
        {"has_limit": True},
        {"supply": replace(stale, uses_model=True)},
        {"supply": replace(stale, made_at_gain=41)},
        {"lead": LEAD},
        {"lead": UNCONFIRMED},
        {"queue": (WAITING,)},
    ):
        assert stop_reason(replace(done, **change)) is None, change


def test_proposals_wait_a_while_for_the_seeds_and_until_one_has_passed():
    assert not wants_proposals(at(15, queue=(SEED,))) and wants_proposals(at(19, queue=(SEED,)))
    assert not wants_proposals(at(60, queue=(SEED,), lead=Lead())) and wants_proposals(at(9, queue=()))


def test_only_a_screening_that_holds_up_the_end_is_abandoned():
    assert should_abandon(at(85, running={SCREEN: 20})) and should_abandon(at(101, running={SCREEN: 100}))
    assert not should_abandon(at(50, running={SCREEN: 20})) and not should_abandon(
        at(95, running={SCREEN: 94})
    )
    assert not should_abandon(at(500, running={CHALLENGE: 20}))
    assert not should_abandon(at(500, running={SCREEN_SEED: 20}, lead=Lead()))


@given(
    st.floats(100, 300),
    st.builds(Durations, *[st.floats(0.1, 60)] * 4),
    st.sampled_from([LEAD, SETTLED, replace(LEAD, new_structure=True), replace(LEAD, time_us=None)]),
    st.sampled_from([(), (SEED,), (WAITING,)]),
)
def test_past_the_budget_nothing_starts_that_would_outlast_the_overtime(elapsed, takes, lead, queue):
    request = next_request(at(elapsed + 0.01, durations=takes, lead=lead, queue=queue, target_us=1))
    seconds = {"screen": takes.screening, "confirm": takes.confirmation, "sanitize": takes.sanitizer}
    assert request is None or elapsed + seconds[request.mode] <= 110
