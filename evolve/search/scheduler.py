"""What to do next. These are pure functions.

A screening is a quick check and timing, which every candidate gets. A confirmation times a promising one
again, against the leader, and costs as much as several screenings. So the scheduler spends few.
"""

import math

from ..evaluator.protocol import Mode
from .snapshot import EvalRequest, Snapshot
from .stopping import fits, last_confirmation, stop_reason

PROPOSAL_WAIT_SECONDS = 10.0  # The longest that proposals wait for the seeds' times.
SEED_WAIT_SECONDS = 30.0  # The longest that the first confirmation waits for them.
PAUSE = 2  # Confirmations pause for this many times their length, because early gains are soon outdone.
PROFILE_EVERY_SECONDS = 120.0  # For a model's prompts. ncu needs the GPU to itself for several seconds.
COMPILE_SECONDS = 90.0  # With less time left, a run does not start to time `torch.compile`.


def wants_proposals(state: Snapshot) -> bool:
    """Proposals are better for knowing the seeds' times, but one slow build does not hold them up."""
    waits_for_seeds = _waits_for_seeds(state, PROPOSAL_WAIT_SECONDS if state.lead.any_passed else math.inf)
    return not (waits_for_seeds or stop_reason(state) or state.supply.limit_reached)


def next_request(state: Snapshot) -> EvalRequest | None:
    """The evaluation to start now, if any."""
    if not state.has_room or state.machine_is_broken:
        return None
    if stop_reason(state):
        return None if state.running else _final_request(state)
    if _time_to_settle_the_lead(state) and (request := _lead_request(state)):
        return request
    if request := _other_baselines(state):
        return request
    if state.queue:
        return EvalRequest(state.queue[0], "screen")
    return None if state.running else last_confirmation(state)  # The GPU would be idle.


def _time_to_settle_the_lead(state: Snapshot) -> bool:
    lead, takes = state.lead, state.durations
    if any(request.mode != "screen" for request in state.running):
        return False
    if lead.leader and not lead.time_us:  # It was timed on another GPU.
        return True
    pause = PAUSE * 2 ** min(lead.misses, 3) * takes.confirmation
    if _since(state, "confirm") < pause or _waits_for_seeds(state, SEED_WAIT_SECONDS):
        return False
    proposals_left = state.supply.allowed - state.supply.made + len(state.queue) if lead.leader else math.inf
    seconds_left = min(state.seconds_left, proposals_left * takes.screening / state.capacity)
    # Near the end, the final confirmation will do.
    return bool(state.target_us) or seconds_left > (2 + PAUSE) * takes.confirmation


def _lead_request(state: Snapshot) -> EvalRequest | None:
    """A new structure is sanitized early, so that a memory error is found while there is time to recover."""
    lead = state.lead
    wants_profile = state.supply.uses_model and _since(state, "profile") > PROFILE_EVERY_SECONDS
    sanitizer = lead.sanitizer if lead.new_structure and lead.time_us else None
    return sanitizer or lead.confirmation or (lead.profile if wants_profile else None)


def _final_request(state: Snapshot) -> EvalRequest | None:
    """Confirm the best challengers, then sanitize and profile the winner, as far as the time allows."""
    lead, takes, in_budget = state.lead, state.durations, state.seconds_left > 0
    if not lead.leader:
        return lead.confirmation if in_budget or not lead.ever_confirmed else None
    if in_budget and fits(state, takes.confirmation + takes.sanitizer) and last_confirmation(state):
        return lead.confirmation
    if lead.sanitizer and (in_budget or fits(state, takes.sanitizer)):
        return lead.sanitizer
    profile = lead.profile if state.seconds_left > takes.sanitizer else None
    return profile or _other_baselines(state)


def _other_baselines(state: Snapshot) -> EvalRequest | None:
    """This is a screening, so it is cancelled like any other if it would overrun the budget."""
    has_begun = any(request.with_compiled for request in state.running)
    is_due = state.seconds_left > COMPILE_SECONDS and not (has_begun or state.seeds_pending or state.fault)
    return state.lead.other_baselines if is_due and not state.abandoned else None


def _waits_for_seeds(state: Snapshot, at_most: float) -> bool:
    return state.seeds_pending and state.elapsed < state.durations.start_up + at_most


def _since(state: Snapshot, mode: Mode) -> float:
    return state.elapsed - state.last_finished.get(mode, -math.inf)
