"""`list`, `show`, `diff` and `report`: they only read, so they work while a run is going."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from . import terminal
from .options import RUNS, AsJson, RunName, RunsDir

if TYPE_CHECKING:
    from ..archive import Archive

Id = Annotated[str | None, Option("--id", metavar="ID", help="One candidate. The start of its id will do.")]
Statuses = Annotated[
    list[str] | None,
    Option("--status", metavar="STATUS", help="Only these, such as ok, wrong or failed. Can be repeated."),
]
Origins = Annotated[
    list[str] | None,
    Option("--origin", metavar="ORIGIN", help="Only these: seed, tuner, llm or agent. Can be repeated."),
]
Limit = Annotated[
    int | None, Option("-n", "--limit", min=1, metavar="N", help="The first N by rank. A table has 20.")
]
Everything = Annotated[bool, Option("--all", help="Every row of the table.")]
AsCsv = Annotated[bool, Option("--csv", help="Print the whole table as CSV.")]


def list_runs(as_json: AsJson = False, runs_dir: RunsDir = RUNS) -> None:
    """List the runs, the latest last.

    Example: evolve list
    """
    from . import tables

    tables.runs(runs_dir, as_json)


def show(
    name: RunName = None,
    id: Id = None,
    status: Statuses = None,
    origin: Origins = None,
    limit: Limit = None,
    everything: Everything = False,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = RUNS,
) -> None:
    """Rank a run's kernels, or show all that is known of one.

    Example: evolve show --origin llm --status ok
    """
    from ..documents import candidate_json
    from . import tables

    archive = _open(name, runs_dir)
    if id is not None:
        terminal.say_json(candidate_json(archive, archive.candidate(id)))
    else:
        choice = tables.Choice(status or [], origin or [], limit)
        if as_json:
            tables.as_json(archive, choice)
        elif as_csv:
            tables.as_csv(archive, choice)
        else:
            tables.ranking(archive, choice, everything)


def _open(name: str | None, runs_dir: Path) -> Archive:
    from .. import folders
    from ..archive import Archive
    from ..store import Store

    return Archive(Store(folders.find(name, runs_dir)))
