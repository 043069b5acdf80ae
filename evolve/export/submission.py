"""A GPU MODE submission: the measured program under a `#!POPCORN` header, and the command to submit it."""

import shlex
from datetime import UTC, datetime
from pathlib import Path

from ..evaluator import rules
from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from .output import Output


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    brief, notes = archive.brief, []
    if not brief.leaderboard:
        raise UsageError(f"This run of {brief.name} has no leaderboard. Export it as a plain file.")
    text = rules.with_header(archive.source(candidate), brief.leaderboard, archive.gpu, brief.gpus)
    rules_enforced = archive.store.get("settings")["submission_rules"]
    refusal = rules.violation(text)
    if refusal and rules_enforced:
        raise UsageError(
            f"{candidate.id} cannot be submitted: {refusal}\nFix a copy of "
            f"{archive.store.path(str(candidate.digest))}, or export another with --id."
        )
    if refusal:
        notes.append(f"Warning: this file cannot be submitted as it is: {refusal}")
    elif not rules_enforced and "__main__" in text:
        notes.append("Warning: the leaderboard may run this file as a script, which this run did not try.")

    deadline = archive.problem.deadline
    if deadline and (end := datetime.fromisoformat(deadline)) < datetime.now(UTC):
        notes.append(
            f"Warning: the deadline of {brief.leaderboard} passed on {end:%Y-%m-%d at %H:%M %Z}. "
            "Unless it has been extended, the leaderboard takes no more submissions."
        )

    gpu = rules.listed_gpu(archive.gpu, brief.gpus)
    if gpu is None:
        notes.append(
            f"The leaderboard {brief.leaderboard} does not list the {archive.gpu.upper()}, so the header "
            f"has no gpu line. It lists: {', '.join(brief.gpus or rules.GPUS)}."
        )
    if refusal or gpu is None:
        return Output(text, notes)
    file = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    options = f"--leaderboard {brief.leaderboard} --gpu {gpu} --mode leaderboard --no-tui"
    return Output(text, notes, f"popcorn submit {file} {options}")
