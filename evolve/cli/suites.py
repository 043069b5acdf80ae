"""`run` and `resume` with many tasks."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer import Exit

from ..settings import UNSTORED, Settings
from ..suite import tasks
from ..suite.suite import Suite
from ..support import threads
from . import listing, terminal
from .progress import SuiteProgress
from .search import interrupted, progress_output, quoted


def run(runs_dir: Path, queue_only: bool, as_json: bool, options: dict[str, Any], started: float) -> None:
    with progress_output(as_json), _fewer_notices():
        suite = Suite.start(tasks.listed(options.pop("task")), runs_dir, queue_only, options)
        with _resumable(suite, options):
            if queue_only:
                suite.queue()
                terminal.say(f"Made {suite.folder}, and a run for each task. On the machine with the GPU:")
                terminal.say(f"  evolve resume {quoted(suite.folder)}")
            else:
                _search(suite, options, started, is_resumed=False)
    _finish(suite, as_json, has_searched=not queue_only)


def resume(folder: Path, as_json: bool, options: dict[str, Any], started: float) -> None:
    with progress_output(as_json), _fewer_notices(), _resumable(suite := Suite(folder), options):
        _search(suite, options, started, is_resumed=True)
    _finish(suite, as_json, has_searched=True)


def _search(suite: Suite, options: dict[str, Any], started: float, is_resumed: bool) -> None:
    with SuiteProgress() as progress:
        why = suite.search(options, started, is_resumed, progress.update)
    terminal.say(f"Stopped after {suite.record.used:.0f} s: {why}.\n")


def _finish(suite: Suite, as_json: bool, has_searched: bool) -> None:
    """The exit status is the highest of any task."""
    runs = listing.of_suite(suite.folder, suite.record)
    if as_json:
        terminal.say_json(runs)
    elif has_searched:
        listing.as_table(runs)
    if failed := [member for member in suite.record.members if member.error]:
        terminal.fail("\n".join(f"{member.task}: {member.error}" for member in failed))
    if has_searched and not all(run["time_us"] for run in runs):
        raise Exit(1)


@contextlib.contextmanager
def _resumable(suite: Suite, options: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        settings = Settings().with_({name: options.get(name) for name in UNSTORED})
        unstored = {name: value for name in UNSTORED if (value := getattr(settings, name))}
        raise interrupted(suite.folder, unstored) from None


@contextlib.contextmanager
def _fewer_notices() -> Iterator[None]:
    """Of what a run logs, the terminal shows only the warnings, and each once. Its run.log has it all."""
    seen: set[str] = set()

    def is_shown(record: logging.LogRecord) -> bool:
        scope, text = threads.scope.get(), record.getMessage()
        if (scope and record.levelno < logging.WARNING) or text in seen:
            return False
        if record.levelno >= logging.WARNING:
            seen.add(text)
        if scope:  # The run's own file gets the record after this.
            terminal.notices.emit(logging.makeLogRecord({"msg": f"{scope.name}: {text}"}))
        return not scope

    terminal.notices.addFilter(is_shown)
    try:
        yield
    finally:
        terminal.notices.removeFilter(is_shown)
