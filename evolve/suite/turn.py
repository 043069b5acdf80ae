"""One task's turn: a search of its run, in a thread of its own, on some of the workers."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..executors.sharing import Workers
from ..run import Run
from ..search.archive import Archive
from ..search.proposals import Proposer
from ..search.snapshot import Snapshot
from ..search.stopping import BUDGET_SPENT, last_confirmation
from ..settings import Settings
from ..support import threads
from .allocation import Grant
from .standing import CAPS, Standing

TURN_IS_OVER = "its turn in the suite is over"
SURVEY_SECONDS = 2.0


class Turn:
    """The suite reads these fields from its own thread, and sets `is_ending` or calls `cut_off`."""

    def __init__(
        self,
        grant: Grant,
        keys: Sequence[str],
        limits: Mapping[str, Any],
        survey: Callable[[Archive], Standing],
        standing: Standing,
    ) -> None:
        """`keys` name its workers. `limits` are settings that hold for this turn, and are not stored."""
        self.grant, self.keys, self.limits = grant, keys, limits
        self.standing, self._survey = standing, survey
        self.is_ending = False  # It proposes no more, and ends once all that it has asked for is evaluated.
        self.state: Snapshot | None = None  # The latest, once its judge has started.
        self._why = BUDGET_SPENT
        self._scope, self._started, self._surveyed = threads.Scope(grant.name), time.monotonic(), 0.0

    def start(self, folder: Path, workers: Workers, options: Mapping[str, Any]) -> None:
        self.future = threads.spawn(lambda: self._search(folder, workers, options))

    def cut_off(self) -> None:
        """As at Ctrl-C, whatever is under way stays in the queue."""
        self.is_ending = self._scope.is_cancelled = True

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def waits_for_seeds(self) -> bool:
        """Once they have all failed, only a model can help, and its replies are worth waiting for."""
        return self.state is None or self.state.seeds_pending or self.state.lead.any_passed

    @property
    def leaves_backlog(self) -> bool:
        state = self.state
        return not state or bool(
            state.queue or state.running or last_confirmation(state) or state.lead.sanitizer
        )

    @property
    def is_exhausted(self) -> bool:
        supply = self.state.supply if self.state and self.limits["iterations"] != 0 else None
        return bool(supply and supply.exhausted and not supply.pending and not self.leaves_backlog)

    @property
    def has_met_own_limit(self) -> bool:
        """Whether its run stopped for a reason that is not the suite's, and so would stop again at once."""
        is_paid_up = any(self.standing.used(name) >= self.limits.get(name, math.inf) for name in CAPS)
        return not (self._why in (BUDGET_SPENT, TURN_IS_OVER) or is_paid_up or self.limits["iterations"] == 0)

    def _search(self, folder: Path, workers: Workers, options: Mapping[str, Any]) -> None:
        threads.scope.set(self._scope)
        run = _RunInTurn(folder, self, workers)
        with contextlib.closing(run._store):
            with contextlib.suppress(threads.Cancelled):
                self._why = run.search(lambda state: self._watch(run._archive, state), **options)
            self.standing = self._survey(run._archive)

    def _watch(self, archive: Archive, state: Snapshot) -> None:
        threads.checkpoint()
        has_new_leader = not self.state or self.state.lead.leader != state.lead.leader
        if has_new_leader or state.elapsed > self._surveyed + SURVEY_SECONDS:
            self.standing, self._surveyed = self._survey(archive), state.elapsed
        self.state = state


class _RunInTurn(Run):
    def __init__(self, folder: Path, turn: Turn, workers: Workers) -> None:
        super().__init__(folder)
        self._turn, self._open_executor = turn, partial(workers.open, turn.keys)

    def _update_settings(self, options: Mapping[str, Any]) -> Settings:
        return replace(super()._update_settings(options), **self._turn.limits)

    def _proposers(self, settings: Settings) -> list[Proposer]:
        return [*super()._proposers(settings), _EndOfTurn(self._archive, settings, self._turn)]


class _EndOfTurn(Proposer):
    """It proposes nothing. Its limit ends the search as any other does, so no paid reply is thrown away."""

    def __init__(self, archive: Archive, settings: Settings, turn: Turn) -> None:
        super().__init__(archive, settings)
        self._turn = turn

    def propose(self) -> bool:
        return False

    @property
    def stuck(self) -> bool:
        return True

    def limit_reached(self) -> str | None:
        return TURN_IS_OVER if self._turn.is_ending else None
