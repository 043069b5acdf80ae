"""Makes a task's run. It is made aside and then moved into place, so a kill leaves none half made."""

import contextlib
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..evaluator.protocol import UsageError
from ..run import Run
from ..search import creation
from ..settings import Settings
from ..storage import suites
from ..storage.suites import Member, Record
from .tasks import options_for

MOST_BYTES = 200  # In a name, before any number.


def make_run(
    folder: Path, record: Record, member: Member, queue_only: bool, place: Mapping[str, Any]
) -> None:
    """`folder` is the suite's, and `place` has the options that say where the workers are."""
    if not is_original(folder, record):  # Reading a task can run its code, outside the sandbox.
        raise UsageError("Its run was never made, and a copy of a suite reads no task. Use `evolve run`.")
    aside, options = folder.resolve() / "making", options_for(member.task, record.options)
    prefix = f"{name}-" if (name := options.pop("name", None)) else ""
    shutil.rmtree(aside, ignore_errors=True)
    try:
        with contextlib.chdir(record.directory):
            run = Run.create(aside, queue_only, **options | dict(place), task=member.task, iterations=0)
        with contextlib.closing(run._store):
            stem = (prefix + run._archive.problem.name).encode()[:MOST_BYTES].decode(errors="ignore")
        names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
        taken = {each.run for each in record.members if each is not member}
        member.run = next(name for name in names if name not in taken and not (folder.parent / name).exists())
        suites.save(folder, record)
        run.folder.rename(folder.parent / member.run)
    except BaseException:
        member.run = None
        raise
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def is_original(folder: Path, record: Record) -> bool:
    return folder.stat().st_ino == record.inode


def has_changed(folder: Path, record: Record, member: Member) -> bool:
    """Whether the task is now another than its run's."""
    try:
        run = Run(folder.parent / str(member.run))
    except UsageError:
        return False
    settings = Settings().with_(options_for(member.task, record.options) | {"task": member.task})
    with contextlib.closing(run._store), contextlib.suppress(UsageError):
        return creation.find_task(settings) != run._archive.problem
    return True
