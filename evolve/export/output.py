"""What every form of export shares: the warnings about a kernel, and writing the file."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from ..storage.store import write_whole
from ..support.files import explain


@dataclass(frozen=True)
class Output:
    text: str
    notes: list[str]  # For the user to read before they use the file.
    command: str | None = None  # Submits the file, if a leaderboard would take it.


def warnings(archive: Archive, candidate: Candidate) -> list[str]:
    unchecked = f"{candidate.id} has not been checked for stray memory accesses"
    causes = [f"{unchecked}: {cause.rstrip('.')}" for cause in _why_not_sanitized(archive, candidate)]
    return [f"Warning: {each}." for each in [*archive.reported(candidate).warnings, *causes]]


def _why_not_sanitized(archive: Archive, candidate: Candidate) -> list[str]:
    if archive.gpu == "cpu":
        return []
    if sanitized := archive.latest(candidate, "sanitize"):
        return sanitized.result.warnings  # Empty unless the tool is missing or could not run.
    if (leader := archive.leader()) and leader.id == candidate.id:
        resume = f"evolve resume {shlex.quote(str(archive.store.folder))} --iterations 0"
        return [f"compute-sanitizer did not run on it. `{resume}` runs it"]
    return ["compute-sanitizer did not run on it, since a search runs it only on the best kernel"]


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
