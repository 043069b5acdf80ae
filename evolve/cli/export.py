"""`export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..support.text import against_baseline, microseconds
from . import options, terminal
from .options import RAY, RUNS, Output, RunName, RunsDir


@options.taking(RAY)
def export(
    name: RunName = None,
    output: Output = Path("submission.py"),
    id: Annotated[str | None, Option("--id", metavar="ID", help="This candidate, not the best.")] = None,
    runs_dir: RunsDir = RUNS,
    **given: Any,
) -> None:
    """Write the best kernel to a file. For a GPU MODE leaderboard's problem, that is a submission.

    Example: evolve export -o submission.py
    """
    from ..run import Run

    run = Run(name, runs_dir)
    written = run.export(output, id, **options.gather(given))
    candidate, machine = written.candidate, run._archive.timed_on(written.candidate)
    assert machine
    time = microseconds(candidate.time_us, candidate.error_us)
    verdict = against_baseline(run._archive.reported(candidate), run._archive.brief.baseline_name)
    terminal.say(f"Wrote {output}: {candidate.id}, {time} on the {machine.name}. It is {verdict}.")
    for note in written.notes:
        terminal.say(note)
    if written.command:
        terminal.say(f"Submit it with:\n  {written.command}")
