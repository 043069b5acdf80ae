"""The ways out of a run, with one file for each form."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from ..evaluator import formats
from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from .output import Output, warnings, write_output

# Each is a module here, whose `render` returns an `Output`, or raises `UsageError` if a kernel does not fit.
FORMS = ("submission", "kernelbench", "solution", "op", "plain")


@dataclass(frozen=True)
class Export:
    candidate: Candidate
    command: str | None  # Submits the file, if a leaderboard would take it.
    notes: list[str]


def export(archive: Archive, candidate: Candidate, path: Path, form: str | None = None) -> Export:
    form = form or formats.get(archive.brief.format).default_export(archive.brief)
    if form not in FORMS:
        raise UsageError(
            f"A run has no export form {form!r}. Use one of: {', '.join(FORMS)}. "
            "For the runs of a model's layers, use `evolve export --as patch`."
        )
    module = importlib.import_module(f"{__name__}.{form}")
    output: Output = module.render(archive, candidate, path)
    write_output(archive, path, output.text)
    return Export(candidate, output.command, output.notes + warnings(archive, candidate))
