"""One task of a suite, between its turns."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..evaluator.protocol import UsageError
from ..proposers.agent import Study
from ..report.standings import UNEVALUATED, caption
from ..run import Run
from ..search.promotion import Promotion
from ..storage.records import FAILURES
from ..storage.suites import Member
from .allocation import Prospect
from .standing import standing, worth_of
from .turn import Turn

log = logging.getLogger("evolve")


class Task:
    def __init__(self, member: Member, folder: Path, options: Mapping[str, Any]) -> None:
        """The run keeps the `options`, even if it gets no turn."""
        self.member, self.folder, self.name = member, folder, folder.name
        self.failed_on: set[str] = set()  # The workers of a turn that failed.
        self.has_met_own_limit = False
        with self._opened() as run:
            Study(archive := run._archive, run._update_settings(options)).recover()
            self.standing = standing(archive, worth_of(archive), member.last_before)
            lead, is_queued = Promotion(archive).lead(), archive.counts().keys() & UNEVALUATED
            self.has_backlog = bool(is_queued or lead.confirmation or lead.sanitizer)

    @property
    def is_new(self) -> bool:
        return not (self.member.turns or self.standing.best)

    def prospect(self) -> Prospect:
        return Prospect(
            name=self.name,
            worth=self.standing.worth,
            seconds=self.member.seconds,
            is_new=self.is_new,
            has_result=bool(self.standing.best),
            room=self.standing.room,
            recent_gain=self.standing.recent_gain,
            has_backlog=self.has_backlog,
        )

    def record(self, turn: Turn, is_whole: bool) -> None:
        """A turn that ended with the command is not whole."""
        self.standing, self.has_backlog = turn.standing, turn.leaves_backlog
        self.member.seconds += turn.elapsed * len(turn.keys)
        self.member.turns += is_whole
        self.member.is_exhausted |= turn.is_exhausted
        self.has_met_own_limit |= turn.has_met_own_limit

    def fail(self, error: BaseException, keys: Sequence[str], may_retry: bool) -> None:
        """The fault may be the GPU's, so where there is another, the task is tried once more."""
        if may_retry and not self.failed_on:
            self.failed_on, self.has_backlog = set(keys), True
            self.member.turns -= 1
            log.warning(f"{self.name} will be tried on another worker: {describe(error)}")
        else:
            give_up(self.member, self.name, error)

    def take_late_replies(self) -> None:
        """Those that came after its turn are in files. They count as spent, and wait to be evaluated."""
        if any(self.folder.glob("reply-*.json")):
            with contextlib.suppress(UsageError, sqlite3.Error), self._opened() as run:
                Study(run._archive, run._resolve({})).recover()
                self.standing = standing(run._archive, self.standing.worth, self.member.last_before)
                self.has_backlog = True

    def outcome(self) -> str:
        if self.standing.best:
            return self.standing.best
        with contextlib.suppress(UsageError, sqlite3.Error), self._opened() as run:
            for seed in run._archive.first_seeds():
                if seed.status in FAILURES:
                    return f"no correct kernel ({caption(seed).partition(chr(10))[0][:200]})"
        return "no result yet"

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Run]:
        """No archive stays open, since a suite may have more runs than a process has files."""
        run = Run(self.folder)
        with contextlib.closing(run._store):
            yield run


def give_up(member: Member, name: str, error: BaseException) -> None:
    """Until the next command, which tries it again."""
    member.error = describe(error)
    log.error(f"{name} is left out: {member.error}")


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
