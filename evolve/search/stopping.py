"""When to stop searching, early enough to confirm and sanitize the winner. These are pure functions."""

from .snapshot import EvalRequest, Snapshot

BUDGET_SPENT = "the budget is spent"
OVERTIME = 0.1  # The share of the budget by which the last evaluations may be planned to pass it.
STALE_PROPOSALS = 150  # With no gain. `benchmarks/search/early_stop.py` shows what stopping there costs.
MAX_MISSES = 3  # Challengers come fastest first, so after this many were no gain, the rest are noise too.


def stop_reason(state: Snapshot) -> str | None:
    """Why nothing more is to be proposed or screened, or None while the search goes on."""
    if state.fault:
        return state.fault
    if state.abandoned or (_must_finish(state, state.durations.screening) and not _seed_comes_first(state)):
        return BUDGET_SPENT
    if state.target_us and state.lead.time_us and state.lead.time_us <= state.target_us:
        return "--target is reached"
    if _tuning_is_done(state):
        stale = state.supply.made - state.supply.made_at_gain
        return (
            f"the last {stale} settings brought no gain, so more tuning is unlikely to. --budget searches on"
        )
    if state.queue or state.is_running("screen") or state.supply.pending:
        return None
    exhausted = "the proposers have nothing left to try" if state.supply.exhausted else None
    return state.supply.limit_reached or exhausted


def should_abandon(state: Snapshot) -> bool:
    """Whether to cancel the running screenings, which then stay in the queue for `resume`."""
    if not (state.running and state.lead.any_passed) or any(r.mode != "screen" for r in state.running):
        return False
    if state.lead.leader and state.seconds_left < 0:
        return True
    return all(_is_overdue(state, request) for request in state.running) and _must_finish(state)


def fits(state: Snapshot, seconds: float) -> bool:
    """Whether work of this length, if it starts now, ends within the budget and its overtime."""
    return state.elapsed + seconds <= state.budget * (1 + OVERTIME)


def last_confirmation(state: Snapshot) -> EvalRequest | None:
    """The confirmation that is worth making before the run ends."""
    return state.lead.confirmation if not state.lead.leader or state.lead.misses < MAX_MISSES else None


def _tuning_is_done(state: Snapshot) -> bool:
    """Only where the user set no limit, and no model could still bring a new idea."""
    supply = state.supply
    if state.has_limit or supply.uses_model or state.queue or not state.lead.leader:
        return False
    return supply.made - supply.made_at_gain >= STALE_PROPOSALS and not last_confirmation(state)


def _must_finish(state: Snapshot, after: float = 0.0) -> bool:
    """Whether the time that is left `after` so many seconds is needed for the final evaluations."""
    takes = state.durations
    needed = after + takes.confirmation + takes.sanitizer
    if any(_is_overdue(state, request) for request in state.running):
        needed += takes.start_up  # Cancelling a screening restarts the judge.
    if not last_confirmation(state):
        needed -= takes.confirmation / 2  # A late gain can use the overtime.
    return state.seconds_left < min(needed, state.budget / 2)


def _seed_comes_first(state: Snapshot) -> bool:
    """Run past the budget only while no seed has passed. A quick seed may also delay the final steps."""
    if not state.lead.any_passed:
        return state.seeds_pending and bool(state.running or state.capacity or state.seconds_left > 0)
    takes, first = state.durations, state.queue[0] if state.queue else None
    is_quick_seed = first and first.origin == "seed" and first.id not in state.slow_builds
    return bool(is_quick_seed) and state.seconds_left > takes.screening + takes.confirmation / 2


def _is_overdue(state: Snapshot, request: EvalRequest) -> bool:
    return (
        request.mode == "screen"
        and state.elapsed - state.running[request] > 2 * state.durations.screening + 1
    )
