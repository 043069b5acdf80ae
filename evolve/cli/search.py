"""`run` and `resume`."""

from __future__ import annotations

import contextlib
import shlex
import sqlite3
import sys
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


@options.taking(TARGET, BUDGET, PLACE, FOUNDING, TIMEOUT, MODELS)
def run(
    queue_only: QueueOnly = False, as_json: AsJson = False, runs_dir: RunsDir = RUNS, **given: Any
) -> None:
    """Search for the fastest kernel for a task.

    Example: evolve run --task vectorsum --gpu h100 --budget 2m
    """
    from ..run import Run

    with _progress_output(as_json):
        settings = options.gather(given)
        made = Run.create(runs_dir, queue_only, **settings)
        if queue_only:
            terminal.say(f"Made {made.folder}, with its seeds in the queue. On the machine with the GPU:")
            terminal.say(f"  evolve resume {quoted(made.folder)}")
        else:
            _search(made, settings)
    _finish(made, as_json, has_searched=not queue_only)


@options.taking(BUDGET, {"gpu": ("GPU", "Go on with another GPU than the run's.")}, PLACE, TIMEOUT, MODELS)
def resume(name: RunName = None, as_json: AsJson = False, runs_dir: RunsDir = RUNS, **given: Any) -> None:
    """Go on with a run: first its queue, then more search.

    Example: evolve resume --budget 10m
    """
    from ..run import Run

    with _progress_output(as_json):
        settings, opened = options.gather(given), Run(name, runs_dir)
        _search(opened, settings)
    _finish(opened, as_json, has_searched=True)


def _progress_output(as_json: bool) -> contextlib.AbstractContextManager[object]:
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
    terminal.say(summary(run._archive, progress.state, _resumption(run)))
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
        terminal.say(f"Interrupted. All that was finished is kept. To go on: {_resumption(run)}")
        raise Exit(130) from None
    except (OSError, sqlite3.Error):
        check_in_place(run.folder)
        raise
    except UsageError as error:
        check_in_place(run.folder)
        if run._store.next_number(Evaluation) == before:
            raise
        raise UsageError(f"{error} The run is kept. To go on: {_resumption(run)}") from None


def _resumption(run: Run) -> str:
    """The command that resumes the run. It repeats this command's workers, which the run does not keep."""
    words = [f"evolve resume {quoted(run.folder)}"]
    for name, value in run._place.items():
        words += [f"--{name}", ",".join(map(str, value)) if name == "devices" else shlex.quote(str(value))]
    return " ".join(words)


def quoted(folder: Path) -> str:
    return shlex.quote(
        f"./{folder}" if str(folder).startswith("-") or len(folder.parts) == 1 else str(folder)
    )
