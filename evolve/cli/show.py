"""`list`, `show`, `diff` and `report`: they only read, so they work while a run is going."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..evaluator.protocol import UsageError
from . import terminal
from .options import RUNS, AsJson, Output, RunName, RunsDir

if TYPE_CHECKING:
    from ..search.archive import Archive
    from ..storage.records import Candidate

Id = Annotated[str | None, Option("--id", metavar="ID", help="One candidate. The start of its id will do.")]
Statuses = Annotated[
    list[str] | None,
    Option("--status", metavar="STATUS", help="Only these, such as ok, wrong or failed. Can be repeated."),
]
Origins = Annotated[
    list[str] | None,
    Option("--origin", metavar="ORIGIN", help="Only these, such as seed, tuner or llm. Can be repeated."),
]
Limit = Annotated[
    int | None, Option("-n", "--limit", min=1, metavar="N", help="The first N by rank. A table has 20.")
]
Everything = Annotated[bool, Option("--all", help="Every row of the table.")]
AsCsv = Annotated[bool, Option("--csv", help="Print the whole table as CSV.")]
Ptx = Annotated[bool, Option("--ptx", help="Print the PTX of the --id, or of the best.")]
Sass = Annotated[bool, Option("--sass", help="Print the SASS of the --id, or of the best.")]
Against = Annotated[str | None, Option("--against", metavar="ID", help="This candidate, not the parent.")]


def list_runs(as_csv: AsCsv = False, as_json: AsJson = False, runs_dir: RunsDir = RUNS) -> None:
    """List the runs, the latest last, with the geometric mean of their speed-ups.

    Example: evolve list --csv
    """
    from . import listing

    _at_most_one({"--csv": as_csv, "--json": as_json})
    runs = listing.of_folder(runs_dir)
    if as_json or as_csv:
        (terminal.say_json if as_json else listing.as_csv)(runs)
    elif runs:
        listing.as_table(runs)
    else:
        terminal.say(f"There is no run in {runs_dir}. Start one with `evolve run`, or give --runs-dir.")


def show(
    name: RunName = None,
    id: Id = None,
    status: Statuses = None,
    origin: Origins = None,
    limit: Limit = None,
    everything: Everything = False,
    ptx: Ptx = False,
    sass: Sass = False,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
    runs_dir: RunsDir = RUNS,
) -> None:
    """Rank a run's kernels, or show all that is known of one.

    Example: evolve show --origin llm --status ok
    """
    from . import tables

    _at_most_one({"--ptx": ptx, "--sass": sass, "--csv": as_csv, "--json": as_json})
    _at_most_one({"--limit": limit, "--all": everything})
    of_many = {"--status": status, "--origin": origin, "--limit": limit, "--all": everything, "--csv": as_csv}
    for option, value in of_many.items():
        _at_most_one({"--id": id is not None, option: value})
        _at_most_one({"--ptx": ptx, "--sass": sass, option: value})
    archive, choice = _open(name, runs_dir), tables.Choice(status or [], origin or [], limit)
    if ptx or sass:
        from . import assembly

        assembly.show(archive, _chosen(archive, id), sass)
    elif id is not None:
        from . import candidate_detail

        (candidate_detail.as_json if as_json else candidate_detail.show)(archive, id)
    elif as_json or as_csv:
        (tables.as_json if as_json else tables.as_csv)(archive, choice)
    else:
        tables.ranking(archive, choice, everything)


def diff(name: RunName = None, id: Id = None, against: Against = None, runs_dir: RunsDir = RUNS) -> None:
    """Show how a candidate, or else the best, differs from its parent.

    Example: evolve diff --id 3fa2 --against 91c0
    """
    from . import candidate_detail

    archive = _open(name, runs_dir)
    candidate_detail.diff(archive, _chosen(archive, id), against)


def report(name: RunName = None, output: Output = Path("report.html"), runs_dir: RunsDir = RUNS) -> None:
    """Write a run as one HTML file, which works offline.

    Example: evolve report -o report.html
    """
    from ..export.output import write_output
    from ..report.page import render

    archive = _open(name, runs_dir)
    write_output(archive, output, render(archive))
    if output.is_file():  # And not a pipe, which may be standard output.
        terminal.say(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB). Open it in a browser.")


def _at_most_one(options: dict[str, object]) -> None:
    if len(given := [option for option, value in options.items() if value]) > 1:
        raise UsageError(f"{given[0]} and {given[1]} do not go together. Leave one out.")


def _chosen(archive: Archive, id: str | None) -> Candidate:
    if candidate := archive.leader() if id is None else archive.candidate(id):
        return candidate
    raise UsageError(f"{archive.store.folder} has no confirmed kernel yet. Choose a candidate with --id.")


def _open(name: str | None, runs_dir: Path) -> Archive:
    from ..search.archive import Archive
    from ..storage import folders
    from ..storage.store import Store

    return Archive(Store(folders.find(name, runs_dir)))
