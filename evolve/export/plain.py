"""The program as it was measured, with what it imports from evolve or from the task."""

from pathlib import Path

from ..evaluator import formats
from ..search.archive import Archive
from ..storage.records import Candidate
from . import task_modules
from .launcher import inline
from .output import Output


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    entry_point = archive.brief.entry_point or formats.get(archive.brief.format).entry_point
    source = archive.source(candidate)
    text = inline(task_modules.embed(source, archive.problem), current_stream=True)
    what = "exactly the file that was measured"
    if text != source:
        what = "the file that was measured, with what it imports from evolve or the task copied in"
    notes = [f"It defines {entry_point}, and is {what}."]
    if archive.gpu == "cpu":
        notes.append("This is a CPU kernel, for which there is no leaderboard, so the file has no header.")
    return Output(text, notes)
