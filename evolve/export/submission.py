"""A confirmed kernel as a file: the program that was measured, under any header that it needs."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ..evaluator import rules
from ..evaluator.protocol import UsageError
from ..programs import features
from ..search.archive import Archive
from ..storage.records import Candidate
from ..storage.store import write_whole
from ..support.files import explain


@dataclass(frozen=True)
class Export:
    candidate: Candidate
    command: str | None  # Submits it, where there is a leaderboard that would take it.
    notes: list[str]


def export(archive: Archive, candidate: Candidate, path: Path) -> Export:
    text, brief = archive.source(candidate), archive.brief
    command = None
    if brief.format == "kernelbench":
        backend = "triton" if any(each.name == "Triton" for each in features.techniques(text)) else "cuda"
        notes = [f"It defines ModelNew. Give it to KernelBench with backend={backend}."]
    elif brief.leaderboard:
        text = rules.with_header(text, brief.leaderboard, archive.gpu, brief.gpus)
        command, notes = _submission(archive, candidate, text, path)
    elif brief.format == "gpu_mode" and not brief.gpus:
        notes = ["It defines custom_kernel(data), and is exactly the file that was measured."]
    else:
        notes = ["This is a CPU kernel, for which there is no leaderboard, so the file has no header."]
    write_output(archive, path, text)
    notes += [f"Warning: {each}." for each in archive.result(candidate).warnings]
    return Export(candidate, command, notes + _sanitizer_notes(archive, candidate))


def _submission(
    archive: Archive, candidate: Candidate, text: str, path: Path
) -> tuple[str | None, list[str]]:
    """The command that submits `text`, if the leaderboard would take it, and what to know before that."""
    brief, notes = archive.brief, []
    held_to_rules = archive.store.get("settings")["submission_rules"]
    refusal = rules.violation(text)
    if refusal and held_to_rules:
        raise UsageError(
            f"{candidate.id} cannot be submitted: {refusal}\nMend a copy of "
            f"{archive.store.path(str(candidate.digest))}, or export another with --id."
        )
    if refusal:
        notes.append(f"Warning: this file cannot be submitted as it is: {refusal}")
    elif not held_to_rules and "__main__" in text:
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
        return None, notes
    file = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
    options = f"--leaderboard {brief.leaderboard} --gpu {gpu} --mode leaderboard --no-tui"
    return f"popcorn submit {file} {options}", notes


def _sanitizer_notes(archive: Archive, candidate: Candidate) -> list[str]:
    """A warning for a GPU kernel that compute-sanitizer has not passed."""
    if archive.gpu == "cpu":
        return []
    if sanitized := archive.latest(candidate, "sanitize"):
        causes = sanitized.result.warnings  # The tool is not installed, or could not run.
    elif (leader := archive.leader()) and leader.id == candidate.id:
        resume = f"evolve resume {shlex.quote(str(archive.store.folder))} --iterations 0"
        causes = [f"compute-sanitizer did not run on it. `{resume}` runs it"]
    else:
        causes = ["compute-sanitizer did not run on it, since a search gives it only the best kernel"]
    unchecked = f"Warning: {candidate.id} has not been checked for stray memory accesses"
    return [f"{unchecked}: {cause.rstrip('.')}." for cause in causes]


def write_output(archive: Archive, path: Path, text: str) -> None:
    """Write a file that the user asked for, but never over one of the run's own."""
    folder, target = archive.store.folder.resolve(), path.resolve()
    own = target.name.startswith(("archive.sqlite", "run.log", "best.py")) and target.parent == folder
    if own or target.parent == folder / "programs":
        raise UsageError(f"{path} is one of the run's own files. Choose another with -o.")
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # Such as /dev/stdout.
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            write_whole(target, text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {explain(error, 'Choose another file with -o.')}") from None
