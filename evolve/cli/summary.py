"""The last lines of a search: the winner, the evidence for it, and anything that is left undone."""

from collections.abc import Iterator

from ..search.archive import Archive
from ..search.snapshot import Snapshot
from ..search.stopping import last_confirmation
from ..storage import reading
from ..storage.records import Candidate
from ..support.text import best_line, microseconds, no_gain, other_baselines
from . import layout
from .progress import spent_line


def summary(archive: Archive, state: Snapshot, resume: str) -> str:
    """`state` is the search's last, and `resume` is the command that goes on with it."""
    counts = ", ".join(f"{count} {status}" for status, count in archive.counts().items())
    lines = ["", f"Candidates: {counts}." + (f" Spent: {spent}." if (spent := spent_line(archive)) else "")]
    if leader := archive.leader():
        lines += _winner(archive, leader)
    else:
        lines.append("No kernel was confirmed as correct, so there is no gain. `evolve show` says why.")
    return "\n".join([*lines, *_undone(archive, state, f"`{resume} --iterations 0`")])


def _winner(archive: Archive, leader: Candidate) -> Iterator[str]:
    machine, result, lineage = archive.timed_on(leader), archive.reported(leader), archive.lineage(leader)
    assert machine
    baseline_name = archive.brief.baseline_name
    yield f"Best on the {machine.name}: {best_line(leader.id, result, baseline_name, machine.floor_us)}."
    yield from other_baselines(result, baseline_name)
    if archive.brief.entry_point:
        yield from layout.case_times(result)
    sanitized = archive.latest(leader, "sanitize")
    finding = (
        f"; {(sanitized.result.warnings or ['compute-sanitizer found nothing'])[0]}" if sanitized else ""
    )
    yield f"Confirmed on {result.samples} fresh inputs{finding}."
    if len(lineage) > 1 and (seed := reading.best_seed(archive.store)):
        finders = " and ".join(f"the {name}" for name in dict.fromkeys(step.origin for step in lineage[1:]))
        seed_time = microseconds((seed.score or 0) * (machine.baseline_us or 0))
        yield f"Found by {finders} from {lineage[0].note}. The best seed takes {seed_time}."
    else:
        yield f"It {'is' if len(lineage) == 1 else 'comes from'} a seed: {lineage[0].note}."
    if verdict := no_gain(result, baseline_name):
        yield verdict
    yield from (f"Warning: {warning}." for warning in result.warnings)


def _undone(archive: Archive, state: Snapshot, command: str) -> Iterator[str]:
    if untried := [each.note for each in state.queue if each.origin == "seed"]:
        yield f"There was no time for {', '.join(untried)}: {command} goes on from there."
    if (due := last_confirmation(state)) and due.candidate != state.lead.leader:
        outcome = "screened faster" if due.rival else "passed its screening"
        time = microseconds(archive.time_at_home(due.candidate))
        yield f"{due.candidate.id} {outcome}, at {time}, but is not confirmed: {command} confirms it."
    if state.lead.sanitizer:
        yield f"There was no time to run compute-sanitizer on the best: {command} runs it."
