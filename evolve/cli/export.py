"""`export`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..evaluator.protocol import UsageError
from ..support.files import user_path
from ..support.text import against_baseline, microseconds, usual_file
from . import options, terminal
from .options import RAY, RUNS, RunName, RunsDir

OUTPUT = Option("-o", "--output", metavar="FILE", parser=user_path, help="The file to write.")
FORMS = (
    "op, submission, kernelbench, solution or plain, as the task suits. Or patch, for all runs of a model."
)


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

    if (form := form and form.strip().lower()) == "patch":
        if id is not None:
            raise UsageError("A patch takes the best kernel of each run. Leave --id out.")
        _export_patch(name, runs_dir, output or Path("fast_model.py"))
        return
    run = Run(name, runs_dir)
    output = output or Path(usual_file(run._archive.brief, form))
    written = run.export(output, id, form, **options.gather(given))
    candidate, machine = written.candidate, run._archive.timed_on(written.candidate)
    assert machine
    time = microseconds(candidate.time_us, candidate.error_us)
    verdict = against_baseline(run._archive.reported(candidate), run._archive.brief.baseline_name)
    terminal.say(f"Wrote {output}: {candidate.id}, {time} on the {machine.name}. It is {verdict}.")
    for note in written.notes:
        terminal.say(note)
    if written.command:
        terminal.say(f"Submit it with:\n  {written.command}")


def _export_patch(name: str | None, runs_dir: Path, output: Path) -> None:
    from ..export import patch, patch_check
    from ..export.output import warnings, write_output
    from ..report import model
    from ..storage import folders

    runs = folders.runs(runs_dir) if name is None else [folders.find(name, runs_dir)]
    layers, unused = patch.gather(runs, runs_dir)
    patch.check_path(layers, output)
    if unused:
        names = ", ".join(folder.name for folder in unused)
        terminal.remark(f"Not used, as runs of another step or lesser runs of a task: {names}.")
    verdict = patch_check.check(layers)
    kept = [layer for layer in layers if not layer.left_out]
    write_output(layers[0].archive, output, patch.render(kept, verdict.summary))
    for line in (verdict.summary, *verdict.notes):
        terminal.say(line)
    for layer in layers:
        outcome = (
            f"is left out: {layer.left_out}"
            if layer.left_out
            else f"is patched. By itself it is {layer.alone}"
        )
        terminal.say(f"{layer.name} {outcome}.")
        for warning in [] if layer.left_out else warnings(layer.archive, layer.best):
            terminal.say(warning)
    report = model.write(layers, verdict, runs[0].resolve().parent if name else runs_dir)
    use = f" Use it with:\n  import {output.stem}\n  {output.stem}.patch(model)" * bool(kept)
    terminal.say(f"Wrote {output}, and the report {report}.{use}")
