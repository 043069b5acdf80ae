"""`run` and `resume`."""

from __future__ import annotations

import contextlib
import shlex
import sqlite3
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ..evaluator.protocol import UsageError
from ..support.text import usual_file
from . import options, terminal
from .options import BUDGET, FOUNDING, MODELS, PLACE, RUNS, TARGET, TIMEOUT, AsJson, RunName, RunsDir

if TYPE_CHECKING:
    from ..run import Run

QueueOnly = Annotated[
    bool, Option("--queue-only", help="Only make the run and queue its seeds: no GPU is needed.")
]
TASKS: options.Group = {
    "task": ("TASK...", f"{TARGET['task'][1]} Repeat it, or name a folder of tasks, for a suite.")
}


@options.taking(TARGET | TASKS, BUDGET, PLACE, FOUNDING, TIMEOUT, MODELS)
def run(
    queue_only: QueueOnly = False, as_json: AsJson = False, runs_dir: RunsDir = RUNS, **given: Any
) -> None:
    """Search for the fastest kernel for a task, or for each of several under one budget.

    Example: evolve run --task vectorsum --gpu h100 --budget 2m
    """
    started = time.monotonic()
    from ..run import Run
    from ..suite.tasks import is_suite

    if is_suite((settings := options.gather(given)).get("task")):
        from . import suites

        return suites.run(runs_dir, queue_only, as_json, settings, started)
    with progress_output(as_json):
        made = Run.create(runs_dir, queue_only, **settings)
        if queue_only:
            terminal.say(f"Made {made.folder}, with its seeds in the queue. On the machine with the GPU:")
            terminal.say(f"  evolve resume {quoted(made.folder)}")
        else:
            _search(made, settings)
    return _finish(made, as_json, has_searched=not queue_only)


@options.taking(BUDGET, {"gpu": ("GPU", "Go on with another GPU than the run's.")}, PLACE, TIMEOUT, MODELS)
def resume(name: RunName = None, as_json: AsJson = False, runs_dir: RunsDir = RUNS, **given: Any) -> None:
    """Go on with a run or a suite: first its queue, then more search.

    Example: evolve resume --budget 10m
    """
    started = time.monotonic()
    from ..run import Run
    from ..storage.folders import find_suite

    settings = options.gather(given)
    if folder := find_suite(name, runs_dir):
        from . import suites

        return suites.resume(folder, as_json, settings, started)
    with progress_output(as_json):
        _search(opened := Run(name, runs_dir), settings)
    return _finish(opened, as_json, has_searched=True)


def progress_output(as_json: bool) -> contextlib.AbstractContextManager[object]:
    """With --json, standard output is kept for the document."""
    terminal.notices.to_stdout = not as_json
    return contextlib.redirect_stdout(sys.stderr) if as_json else contextlib.nullcontext()


def _finish(run: Run, as_json: bool, has_searched: bool) -> None:
    from . import tables

    if as_json:
        tables.as_json(run._archive, tables.Choice([], [], None))
    if has_searched and run.best is None:
        raise Exit(1)


def _search(run: Run, settings: dict[str, Any]) -> None:
    from .progress import Progress
    from .summary import summary

    terminal.say(f"Run: {run.folder}")
    with resumable(run), Progress(run._archive) as progress:
        run.search(progress.update, **settings)
    terminal.say(summary(run._archive, progress.state, resumption(run.folder, run._place)))
    if run.best:
        terminal.say(f"Export it: evolve export {quoted(run.folder)} -o {usual_file(run._archive.brief)}")


@contextlib.contextmanager
def resumable(run: Run) -> Iterator[None]:
    """Whatever stops the work, say how to go on."""
    from ..storage.records import Evaluation
    from ..storage.store import check_in_place

    before = run._store.next_number(Evaluation)
    try:
        yield
    except KeyboardInterrupt:
        raise interrupted(run.folder, run._place) from None
    except (OSError, sqlite3.Error):
        check_in_place(run.folder)
        raise
    except UsageError as error:
        check_in_place(run.folder)
        if run._store.next_number(Evaluation) == before:
            raise
        raise UsageError(f"{error} The run is kept. To go on: {resumption(run.folder, run._place)}") from None


def interrupted(folder: Path, unstored: dict[str, Any]) -> Exit:
    terminal.say(f"Interrupted. All that was finished is kept. To go on: {resumption(folder, unstored)}")
    return Exit(130)


def resumption(folder: Path, unstored: dict[str, Any]) -> str:
    """The command that resumes a run or a suite. It repeats the options that the folder does not keep."""
    words = [f"evolve resume {quoted(folder)}"]
    for name, value in unstored.items():
        shown = ",".join(map(str, value)) if name == "devices" else shlex.quote(str(value))
        words += [f"--{name.replace('_', '-')}", shown]
    return " ".join(words)


def quoted(folder: Path) -> str:
    return shlex.quote(
        f"./{folder}" if str(folder).startswith("-") or len(folder.parts) == 1 else str(folder)
    )
