"""A confirmed kernel as a submission: the file that was measured, under any header that it needs."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path

from . import features
from .archive import Archive
from .evaluator import rules
from .evaluator.protocol import UsageError
from .records import Candidate
from .store import write_whole


@dataclass(frozen=True)
class Export:
    candidate: Candidate
    command: str | None  # Submits it, where there is a leaderboard for it.
    notes: list[str]


def export(archive: Archive, candidate: Candidate, path: Path) -> Export:
    text, brief, gpu = archive.source(candidate), archive.brief, archive.gpu.upper()
    command, notes, leaderboard = None, [], brief.leaderboard
    if brief.format == "kernelbench":
        backend = "triton" if any(each.name == "Triton" for each in features.techniques(text)) else "cuda"
        notes.append(f"It defines ModelNew. Give it to KernelBench with backend={backend}.")
    elif leaderboard is None:
        notes.append("This is a CPU kernel, for which there is no leaderboard, so the file has no header.")
    else:
        text = rules.with_header(text, leaderboard, gpu, brief.gpus)
        if reason := rules.violation(text):
            raise UsageError(
                f"{candidate.id} cannot be submitted: {reason}\nMend a copy of "
                f"{archive.store.path(str(candidate.digest))}, or export another with --id."
            )
        if rules.is_ranked_on(gpu, brief.gpus):
            file = shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
            command = (
                f"popcorn submit {file} --leaderboard {leaderboard} --gpu {gpu} --mode leaderboard --no-tui"
            )
        else:
            notes.append(f"No leaderboard has the {gpu}, so the header has no gpu line.")
    write_output(archive, path, text)
    return Export(
        candidate, command, notes + [f"Warning: {each}." for each in archive.result(candidate).warnings]
    )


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
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
