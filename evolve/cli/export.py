"""`export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..support.files import user_path
from ..support.text import against_baseline, microseconds, usual_file
from . import options, terminal
from .options import RAY, RUNS, RunName, RunsDir

OUTPUT = Option("-o", "--output", metavar="FILE", parser=user_path, help="The file to write.")
FORMS = "op, submission, kernelbench or plain. The default follows the task."


@options.taking(RAY)
def export(
    name: RunName = None,
    output: Annotated[Path | None, OUTPUT] = None,
    form: Annotated[str | None, Option("--as", metavar="FORM", help=FORMS)] = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="This candidate, not the best.")] = None,
    runs_dir: RunsDir = RUNS,
    **given: Any,
) -> None:
    """Write the best kernel to a file. For your own code that is an op, and for a leaderboard a submission.

    Example: evolve export -o submission.py
    """
    from ..run import Run

    run = Run(name, runs_dir)
    output = output or Path(usual_file(run._archive.brief))
    written = run.export(output, id, form and form.strip().lower(), **options.gather(given))
    candidate, machine = written.candidate, run._archive.timed_on(written.candidate)
    assert machine
    time = microseconds(candidate.time_us, candidate.error_us)
    verdict = against_baseline(run._archive.reported(candidate), run._archive.brief.baseline_name)
    terminal.say(f"Wrote {output}: {candidate.id}, {time} on the {machine.name}. It is {verdict}.")
    for note in written.notes:
        terminal.say(note)
    if written.command:
        terminal.say(f"Submit it with:\n  {written.command}")
