"""The program exactly as it was measured."""

from pathlib import Path

from ..evaluator import formats
from ..search.archive import Archive
from ..storage.records import Candidate
from .output import Output


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    entry_point = archive.brief.entry_point or formats.get(archive.brief.format).entry_point
    notes = [f"It defines {entry_point}, and is exactly the file that was measured."]
    if archive.gpu == "cpu":
        notes.append("This is a CPU kernel, for which there is no leaderboard, so the file has no header.")
    return Output(archive.source(candidate), notes)
