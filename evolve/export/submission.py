"""A GPU MODE submission: the measured program under a `#!POPCORN` header, and the command to submit it."""

import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

from ..evaluator import rules
from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from . import task_modules
from .output import Output

IMPORTS_REFERENCE = re.compile(r"\b(?:from|import) +reference\b")


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    brief, notes = archive.brief, []
    if not brief.leaderboard:
        raise UsageError(f"This run of {brief.name} has no leaderboard. Export it as a plain file.")
    source, board = archive.source(candidate), (brief.leaderboard, archive.gpu, brief.gpus)
    text = rules.as_submitted(source, *board)
    if IMPORTS_REFERENCE.search(source) and "reference.py" in archive.problem.files:
        whole = rules.as_submitted(task_modules.embed(source, archive.problem), *board)
        if rules.violation(whole):
            notes.append("It imports files of the task, which the leaderboard supplies. Keep them beside it.")
        else:
            text = whole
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
