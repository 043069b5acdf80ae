"""A suite, with the steps that a command takes on it: start it, find it again, and search."""

import contextlib
import logging
import math
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from .. import proposers
from ..evaluator.protocol import Json, UsageError
from ..executors import placing, sharing
from ..proposers import prompting
from ..proposers.llm import proposer as llm
from ..run import Run
from ..search.stopping import BUDGET_SPENT
from ..settings import FIXED, LIMITS, PER_COMMAND, PLACE, Settings, resolve
from ..storage import folders, suites
from ..storage.records import Candidate
from ..storage.suites import Member, Record
from ..support.files import user_path
from . import making, tasks
from .allocation import State
from .limits import Limits
from .loop import Loop, Watch
from .member import Task, give_up

SAVE_SECONDS = 1.0
log = logging.getLogger("evolve")


class Suite:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve() if folder.name in ("", "..") or folder.is_symlink() else folder
        self.record = suites.load(folder)
        self._saved = self._started = time.monotonic()

    @classmethod
    def start(cls, given: Sequence[object], runs_dir: Path, queue_only: bool, options: Json) -> Self:
        """A new suite, or the one that the same command began and did not finish."""
        names = tasks.expand(given)
        tasks.check_options(names, options)
        settings = _checked(resolve({}, (), options), will_search=not queue_only)
        if not queue_only:
            placing.kind(settings)
        kept, limits = _storable(options), _limits(options)
        if folder := _interrupted(runs_dir, names, kept):
            log.info(f"These tasks have an unfinished suite, {folder}, so that goes on.")
            (suite := cls(folder))._drop_outdated_runs()
            return suite
        folder = folders.claim(runs_dir, settings.name, "suite")
        members = [Member(name) for name in names]
        suites.save(folder, Record(members, kept, limits, str(Path.cwd()), folder.stat().st_ino, time.time()))
        return cls(folder)

    def queue(self) -> None:
        """Only make the runs."""
        with self._working():
            self._make_runs(True, {}, lambda: True)
            self.record.has_ended = True

    def search(self, options: Json, started: float, is_resumed: bool, watch: Watch) -> str:
        """Make any runs that are missing, and give turns until a limit is reached. Return which."""

        def on_progress(state: State, opened: Sequence[Task]) -> None:
            self._count_time()
            watch(state, opened)

        self._check_fixed(options)
        options = {name: value for name, value in options.items() if name not in FIXED}
        if "prompts" in options:
            options["prompts"] = user_path(options["prompts"]).absolute()
        with self._working():
            record, given = self.record, _limits(options)
            renews = record.has_ended or (bool(given) if is_resumed else given != record.limits)
            ends = given if renews else _limits(record.limits)
            settings = resolve(record.options, record.options, options | ends)
            gpu = self._gpu(_checked(settings, will_search=True), asked="gpu" in options)
            record.options |= _storable(options)
            if renews:
                self._renew(given)
            self._started = started - record.used
            limits = Limits(settings, len(record.members), "concurrency" in record.options)
            tasks = f"{len(record.members):,} task{'s' * (len(record.members) != 1)}"
            log.info(f"Suite: {self.folder}, with {tasks}{_time_left(limits, record)}.")
            for member in record.members:  # A proposer may have come that has something to try.
                member.is_exhausted &= not (limits.asks_model or "proposers" in options)
            with sharing.workers(gpu, settings) as workers:
                place = {name: options[name] for name in PLACE if name in options}
                self._make_runs(False, place, lambda: self._count_time() < limits.seconds)
                options = {name: value for name, value in options.items() if name not in LIMITS}
                why = Loop(self._open_runs(options), workers, limits, options, self._started).run(on_progress)
            record.has_ended = True
        return why if all(each.run or each.error for each in record.members) else BUDGET_SPENT

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """One process at a time. The runs log at once, so none may set the level back for the others."""
        with folders.evaluating(self.folder):
            self.record, level = suites.load(self.folder), log.level
            log.setLevel(logging.DEBUG)
            try:
                yield
            finally:
                log.setLevel(level)
                if self.folder.exists():
                    suites.save(self.folder, self.record)

    def _drop_outdated_runs(self) -> None:
        with self._working():
            for index, member in enumerate(self.record.members):
                if member.run and making.has_changed(self.folder, self.record, member):
                    log.warning(
                        f"{member.task} has changed since {member.run} was made, so it gets a new run."
                    )
                    self.record.members[index] = Member(member.task)

    def _count_time(self) -> float:
        """The file is charged ahead until its next save, so that a kill never adds to the budget."""
        self.record.used = (now := time.monotonic()) - self._started
        if now > self._saved + SAVE_SECONDS:
            suites.save(self.folder, replace(self.record, used=self.record.used + SAVE_SECONDS))
            self._saved = now
        return self.record.used

    def _check_fixed(self, options: Json) -> None:
        """A settings file may repeat what the suite was started with."""
        for name in options.keys() & tasks.NOT_FOR_A_SUITE:
            raise UsageError(tasks.NOT_FOR_A_SUITE[name])
        for name, value in _storable(options).items():
            if name in FIXED and value != (kept := self.record.options.get(name, getattr(Settings, name))):
                raise UsageError(f"This suite's {name} is {kept!r}, and cannot change. Start a new suite.")
        if "task" in options:
            given = tasks.expand(tasks.listed(options["task"]))
            if given != [each.task for each in self.record.members]:
                raise UsageError("This suite's tasks cannot change. Start a new suite with `evolve run`.")

    def _renew(self, limits: Json) -> None:
        self.record.limits, self.record.used, self.record.has_ended = limits, 0.0, False
        for member, run in self._runs():
            member.last_before = run._store.next_number(Candidate) - 1

    def _runs(self) -> Iterator[tuple[Member, Run]]:
        """Those that can be opened."""
        for member in self.record.members:
            with contextlib.suppress(UsageError, sqlite3.Error):
                if member.run:
                    run = Run(self.folder.parent / member.run)
                    with contextlib.closing(run._store):
                        yield member, run

    def _gpu(self, settings: Settings, asked: bool) -> str:
        for _, run in self._runs():
            return placing.moved(run._archive.gpu, settings, asked)
        return placing.kind(settings)

    def _make_runs(self, queue_only: bool, place: Mapping[str, Any], has_time: Callable[[], bool]) -> None:
        members = self.record.members
        for index, member in enumerate(members):
            member.error = None
            if not suites.run_of(self.folder, member):
                members[index] = member = Member(member.task)
                try:
                    if has_time():
                        making.make_run(self.folder, self.record, member, queue_only, place)
                except Exception as error:  # noqa: BLE001 - a task's own code has run
                    give_up(member, member.task, error)
        if all(member.error for member in members) and making.is_original(self.folder, self.record):
            shutil.rmtree(self.folder)
            raise UsageError("No run could be made for any of the tasks. Mend them, and start again.")

    def _open_runs(self, options: Json) -> list[Task]:
        opened = []
        for member in self.record.members:
            try:
                opened += [Task(member, self.folder.parent / member.run, options)] if member.run else []
            except (UsageError, sqlite3.Error) as error:
                give_up(member, str(member.run), error)
        return opened


def _time_left(limits: Limits, record: Record) -> str:
    left = max(limits.seconds - record.used, 0)
    return f" and {left:,.0f} s of its budget left" if left < math.inf else ""


def _checked(settings: Settings, will_search: bool) -> Settings:
    """What would fail for every task is refused once."""
    proposers.check(settings)
    if "llm" in settings.proposers and will_search and settings.iterations != 0:
        llm.connect(settings)
    return settings


def _storable(options: Json) -> Json:
    """As a run keeps them: parsed, and with no secret."""
    names = sorted(options.keys() - {"task", *PER_COMMAND})
    settings = Settings().with_({name: options[name] for name in names})
    if settings.prompts:
        prompting.read_overrides(Path(settings.prompts))
    return {name: settings.to_json()[name] for name in names}


def _limits(options: Json) -> Json:
    settings = Settings().with_({name: options.get(name) for name in LIMITS})
    return {name: value for name in LIMITS if (value := getattr(settings, name)) is not None}


def _interrupted(runs_dir: Path, names: list[str], options: Json) -> Path | None:
    """The latest suite of these tasks and these fixed options, if it was started here and has not ended."""
    for folder, record in reversed(suites.suites(runs_dir).items()):
        is_same = [each.task for each in record.members] == names and record.directory == str(Path.cwd())
        if not (is_same and all(options.get(name) == record.options.get(name) for name in (*FIXED, "gpu"))):
            continue
        return folder if making.is_original(folder, record) and not record.has_ended else None
    return None
