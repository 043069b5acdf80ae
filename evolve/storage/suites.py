"""A suite's folder. It lies beside its runs, and holds one file: their names, and how far it has come."""

import json
import logging
from pathlib import Path

import msgspec

from ..evaluator.protocol import Json, UsageError
from ..support.files import explain
from .store import Store, write_whole

FILE = "suite.json"
FORMAT = 1
log = logging.getLogger("evolve")


class Member(msgspec.Struct):
    task: str  # As it was given.
    run: str | None = None  # The name of its run, which is set just before that appears.
    error: str | None = None  # Why its run could not be made, or why its last turn failed.
    turns: int = 0
    seconds: float = 0.0  # Of workers' time.
    last_before: int = 0  # The number of its last candidate when the present limits were set.
    is_exhausted: bool = False  # Its proposers had nothing left to try.


class Record(msgspec.Struct):
    """These fields are the file's, so a change to one needs a new `FORMAT`."""

    members: list[Member]
    options: Json  # Those that its runs are made with.
    limits: Json  # --budget, --iterations and --patience.
    directory: str  # The working directory, from which tasks are found.
    inode: int  # The folder's own, which tells it from a copy.
    made: float
    used: float = 0.0  # Seconds of the budget.
    has_ended: bool = False  # It reached its limits, and was not interrupted.
    format: int = FORMAT


def load(folder: Path) -> Record:
    remedy = "Its runs are whole: resume each by its name, or restore the file."
    try:
        record = msgspec.convert(json.loads((folder / FILE).read_bytes()), Record)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"Cannot read {folder / FILE}: {error}. {remedy}") from None
    if record.format > FORMAT:
        raise UsageError(
            f"{folder} has format {record.format}, and this evolve reads up to {FORMAT}. Upgrade."
        )
    if any(Path(each.run).name != each.run or each.run in ("", "..") for each in record.members if each.run):
        raise UsageError(f"{folder / FILE} names a run outside {folder.parent}. {remedy}")
    return record


def save(folder: Path, record: Record) -> None:
    try:
        write_whole(folder / FILE, json.dumps(msgspec.to_builtins(record), indent=1))
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {explain(error, 'Check that it is still there.')}"
        ) from None


def run_of(folder: Path, member: Member) -> Path | None:
    return run if member.run and (run := folder.parent / member.run).exists() else None


def suites(runs_dir: Path) -> dict[Path, Record]:
    """Those that can be read, oldest first."""
    found = {}
    for file in runs_dir.glob(f"*/{FILE}"):
        try:
            found[file.parent] = load(file.parent)
        except UsageError as error:
            log.warning(str(error))
    return dict(sorted(found.items(), key=lambda pair: pair[1].made))


def count_proposals(store: Store, after: int) -> int:
    """Those that came after the candidate with this number."""
    return int(store.value("SELECT count(*) FROM candidates WHERE number > ? AND origin != 'seed'", after))
