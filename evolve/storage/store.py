"""A run folder: the SQLite archive, and the programs beside it. The queries are in other modules."""

import contextlib
import dataclasses
import functools
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from ..evaluator.protocol import UsageError
from ..programs import program
from ..support.files import explain
from .migrations import FORMAT, format_of, upgrade, upgraded_copy
from .records import Candidate, Evaluation, Structure, Ticket

APPLICATION = int.from_bytes(b"evlv")
FILE = "archive.sqlite"
UNFINISHED = "{} is empty: it is being made, or was stopped before it began. If so, remove it and start anew."
# No write-ahead log: it works neither on a network file system nor in a read-only folder.
PRAGMAS = ("foreign_keys = ON", "journal_mode = PERSIST", "synchronous = NORMAL", "temp_store = MEMORY")
Record = TypeVar("Record", Candidate, Evaluation, Structure, Ticket)
COLUMNS = {
    kind.TABLE: [field.name for field in dataclasses.fields(kind)]
    for kind in (Candidate, Evaluation, Structure, Ticket)
}


class Store:
    """For one thread. Other processes may read and write the same run meanwhile.

    An archive in an older format is read through a copy, and upgraded by the first transaction.
    """

    def __init__(self, folder: Path, new: bool = False) -> None:
        self.folder = folder
        self._in_batch = self._in_step = False
        self._on_commit: list[Callable[[], object]] = []
        if not (folder / FILE).is_file():
            raise UsageError(f"{folder} is not a run: it has no {FILE}. `evolve list` shows the runs.")
        try:
            # Where the file cannot be written, SQLite opens it for reading.
            address = f"{(folder / FILE).resolve().as_uri()}?mode=rw"
            self._db = self._file = sqlite3.connect(address, uri=True, timeout=60, isolation_level=None)
            self._check_format()
            for pragma in PRAGMAS:
                self._db.execute(f"PRAGMA {pragma}")
            if format_of(self._file) < FORMAT:
                self._db = upgraded_copy(self._file)
            self._started = time.monotonic() - self.get("clock", 0.0)
        except sqlite3.Error as error:
            raise UsageError(
                f"Cannot open {folder / FILE}: {explain(error, 'Restore it from a copy.')}"
            ) from None
        if not new and self.value("SELECT 1 FROM meta") is None:
            raise UsageError(UNFINISHED.format(folder))

    @classmethod
    def create(cls, folder: Path) -> Self:
        (folder / "programs").mkdir()
        schema = Path(__file__).with_name("schema.sql").read_text()
        stamp = f"PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT};"
        with contextlib.closing(sqlite3.connect(folder / FILE)) as db:
            db.executescript(f"BEGIN; {stamp} {schema} COMMIT;")
        return cls(folder, new=True)

    def _check_format(self) -> None:
        if self.value("PRAGMA page_count") == 0:
            raise UsageError(UNFINISHED.format(self.folder))
        if self.value("PRAGMA application_id") != APPLICATION or format_of(self._file) < 1:
            raise UsageError(f"{self.folder} is not a run: its {FILE} is not evolve's. Try `evolve list`.")
        if (found := format_of(self._file)) > FORMAT:
            raise UsageError(
                f"{self.folder} has format {found}, and this evolve reads up to {FORMAT}. Upgrade evolve."
            )

    def close(self) -> None:
        self._db.close()
        self._file.close()

    def now(self) -> float:
        return float(time.monotonic() - self._started)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing. One inside another joins it."""
        if self._in_step:
            yield
            return
        with self.batch(), self._writing():
            if self._db is not self._file:
                upgrade(self._file)
                self._db = self._file
            if not self._db.in_transaction:
                self._db.execute("BEGIN IMMEDIATE")
                self._started = min(self._started, time.monotonic() - self.get("clock", 0.0))
            self._db.execute("SAVEPOINT step")
            self._in_step, promised = True, len(self._on_commit)
            try:
                yield
            except BaseException:
                del self._on_commit[promised * self._db.in_transaction :]  # A full disk may have undone all.
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK TO step")
                raise
            finally:
                self._in_step = False
            self._db.execute("RELEASE step")

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """The transactions in here share one commit, at the end. One that fails undoes only itself."""
        if self._in_batch:
            yield
            return
        self._in_batch = True
        try:
            yield
        finally:
            promised, self._on_commit = self._on_commit, []
            self._in_batch = self._in_step = False
            if self._db.in_transaction:
                with self._writing(), self._db:
                    self.put("clock", self.now())
            for action in promised:
                action()

    def on_commit(self, action: Callable[[], object]) -> None:
        """Call `action` once everything written so far is committed. If that fails, it is never called."""
        if self._in_batch:
            self._on_commit.append(action)
        else:
            action()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise write_failure(self.folder, error) from None

    def execute(self, sql: str, *values: object) -> sqlite3.Cursor:
        if self._db is not self._file and not self._db.in_transaction and format_of(self._file) == FORMAT:
            self._db = self._file  # Another process has upgraded it, so the copy is out of date.
        return self._db.execute(sql, values)

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.execute(sql, *values).fetchall()

    def value(self, sql: str, *values: object) -> Any:
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def select(self, kind: type[Record], clause: str = "", *values: object) -> list[Record]:
        return [kind(*row) for row in self.rows(f"{_selection(kind.TABLE)} {clause}", *values)]

    def first(self, kind: type[Record], clause: str, *values: object) -> Record | None:
        return next(iter(self.select(kind, f"{clause} LIMIT 1", *values)), None)

    def where(self, kind: type[Record], column: str, value: object) -> list[Record]:
        return self.select(kind, f"WHERE {column} = ?", value)

    def by_id(self, kind: type[Record], id: str | None) -> Record | None:
        return self.first(kind, "WHERE id = ?", id)

    def next_number(self, kind: type[Record]) -> int:
        return int(self.value(f"SELECT coalesce(max(number), 0) + 1 FROM {kind.TABLE}"))

    def save(self, record: Record) -> Record:
        """Insert the record, or replace the one that has its first field."""
        self.execute(_upsert(record.TABLE), *(getattr(record, name) for name in COLUMNS[record.TABLE]))
        return record

    def get(self, key: str, default: Any = None) -> Any:
        found = self.value("SELECT value FROM meta WHERE key = ?", key)
        return default if found is None else json.loads(found)

    def put(self, key: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, json.dumps(value))

    def path(self, digest: str) -> Path:
        return self.folder / "programs" / f"{digest}.py"

    def write_program(self, source: str) -> str:
        digest = program.digest(source)
        write_whole(self.path(digest), source)
        return digest

    def read_program(self, digest: str) -> str:
        try:
            source = self.path(digest).read_bytes().decode(errors="replace")
        except OSError as error:
            check_in_place(self.folder)
            raise UsageError(f"Cannot read {self.path(digest)}: {error.strerror}. Restore it.") from None
        if program.digest(source) != digest:
            raise UsageError(
                f"{self.path(digest)} has changed since it was stored. Restore it, and edit a copy instead."
            )
        return source


def check_in_place(folder: Path) -> None:
    if not (folder / FILE).exists():
        raise UsageError(
            f"{folder} was renamed, moved or removed while it was in use. If it still exists, it holds all "
            "that was finished: go on with `evolve resume` and its new path."
        ) from None


def write_failure(folder: Path, error: OSError | sqlite3.Error) -> UsageError:
    check_in_place(folder)
    is_locked = getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY"
    remedy = "Close the program that has it open." if is_locked else "Copy the run to where you can write."
    return UsageError(f"Cannot write to {folder}: {explain(error, remedy)} Nothing written before is lost.")


@functools.cache
def _selection(table: str) -> str:
    return f"SELECT {', '.join(f'{table}.{name}' for name in COLUMNS[table])} FROM {table}"


@functools.cache
def _upsert(table: str) -> str:
    names = COLUMNS[table]
    # To set an id, even to itself, SQLite reads every row that could refer to it.
    changes = ", ".join(f"{name} = excluded.{name}" for name in names[1:] if name != "id")
    return (
        f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))}) "
        f"ON CONFLICT ({names[0]}) DO UPDATE SET {changes}"
    )


def write_whole(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old file or the new one."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
