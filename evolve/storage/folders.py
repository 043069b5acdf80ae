"""Where runs live: naming a new one, finding an old one, and letting one process at a time work on it."""

import contextlib
import difflib
import fcntl
import itertools
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ..evaluator.protocol import UsageError
from ..support.files import explain, user_path
from . import suites
from .store import FILE, Store, write_failure


class Busy(UsageError):
    """Another process evaluates for this run."""


def check_name(runs_dir: Path, name: str) -> None:
    if not re.fullmatch(r"\w[\w.+ -]*", name) or len(name.encode()) > 100:
        raise UsageError(
            f"{name!r} cannot name a run. Use up to 100 letters, digits, '.', '_' and '-', a letter or digit "
            "first; --runs-dir chooses the place."
        )
    if (runs_dir / name).exists():
        raise UsageError(
            f"The name {name!r} is taken in {runs_dir}. Choose another --name, or go on with `evolve resume`."
        )


def claim(runs_dir: Path, name: str | None, stem: str) -> Path:
    """Make an empty folder, called `name` or else after `stem` and the time."""
    stem = re.sub(r"[^\w.]+", "-", stem) + time.strftime("-%Y%m%d-%H%M%S")
    try:
        runs_dir.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            if name is not None:
                check_name(runs_dir, name)
            folder = runs_dir / (name or (stem if attempt == 1 else f"{stem}-{attempt}"))
            if not folder.exists():
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    break
    except OSError as error:
        raise UsageError(f"Cannot make a run in {runs_dir}: {explain(error, 'Use --runs-dir.')}") from None
    return folder


def runs(runs_dir: Path) -> list[Path]:
    """Oldest first."""
    return sorted((file.parent for file in runs_dir.glob(f"*/{FILE}")), key=_made)


def _made(folder: Path) -> float:
    """A run that cannot be opened counts as made when its archive last changed."""
    with contextlib.suppress(UsageError), contextlib.closing(Store(folder)) as store:
        return float(store.get("made", 0))
    return (folder / FILE).stat().st_mtime


def find_suite(name: str | None, runs_dir: Path) -> Path | None:
    """The suite of this name or path. With no name, the latest run's suite, or one that is newer still."""
    if name is not None:
        for place in (runs_dir / name, user_path(name)):
            if (place / FILE).is_file() or (place / suites.FILE).is_file():
                return place if (place / suites.FILE).is_file() else None
        return None
    known = suites.suites(runs_dir)
    latest = runs(runs_dir)[-1:] if known else []
    for folder, record in reversed(known.items()):
        if all(record.made > _made(run) or run.name in (m.run for m in record.members) for run in latest):
            return folder
    return None


def find(run: str | Path | None, runs_dir: Path) -> Path:
    """`run` is a path or a name, and None is the latest."""
    if run is not None:
        places = [runs_dir / run, user_path(run)] if isinstance(run, str) else [user_path(run)]
        for place in places:
            if (place / FILE).is_file():
                return place
        for place in places:
            if (place / suites.FILE).is_file():
                raise UsageError(f"{place} is a suite. Name one of its runs, which `evolve list` shows.")
            if place.exists():
                raise UsageError(f"{place} is not a run: it has no {FILE}. `evolve list` shows the runs.")
    known = runs(runs_dir)
    if run is None and known:
        return known[-1]
    if run is None:
        raise UsageError(f"There is no run in {runs_dir}. Start one with `evolve run`, or give --runs-dir.")
    nearest = difflib.get_close_matches(str(run), [folder.name for folder in known], n=1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else "`evolve list` shows the runs."
    raise UsageError(f"There is no run {str(run)!r}, as a path or in {runs_dir}. {remedy}")


@contextlib.contextmanager
def evaluating(folder: Path) -> Iterator[None]:
    """The system drops this lock with its process, so none is ever stale."""
    try:
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise write_failure(folder, error) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy(f"Another evolve is working on {folder}. Wait for it, or stop it.") from None
        yield
