"""How a search is going: a live panel on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from ..search.archive import Archive
from ..search.snapshot import Snapshot
from ..storage import reading, stored
from ..storage.records import FAILURES
from ..support.text import best_line, microseconds, plain
from . import interrupts, terminal

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

    from ..suite.allocation import State
    from ..suite.member import Task

PANEL_SECONDS, LINE_SECONDS = 0.5, 15.0


class Display:
    live: Live | None = None
    shown = 0.0

    def __enter__(self) -> Self:
        if sys.stdout.isatty():
            from rich.live import Live

            live = Live(auto_refresh=False, transient=True)
            if not live.console.is_dumb_terminal:
                self.live = live
                live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def is_due(self, elapsed: float) -> bool:
        """A log gets ever fewer lines, so that a night's run stays readable."""
        pause = PANEL_SECONDS if self.live else max(LINE_SECONDS, min(elapsed / 10, 300))
        if is_due := elapsed >= self.shown + pause:
            self.shown = elapsed
        return is_due

    def show(self, rows: dict[str, str], share: float) -> None:
        if self.live:
            self.live.update(_panel(rows, share), refresh=True)
        else:
            terminal.say(" | ".join(f"{name} {text}" for name, text in rows.items() if text))


class Progress(Display):
    def __init__(self, archive: Archive) -> None:
        self.archive, self.before = archive, reading.count_screenings(archive.store)
        self.state = Snapshot(0)  # The latest.

    def update(self, state: Snapshot) -> None:
        interrupts.checkpoint()
        self.state = state
        if not self.is_due(state.elapsed):
            return
        done = reading.count_screenings(self.archive.store) - self.before
        used = _used(state.elapsed, state.budget)
        if 0 < state.supply.allowed < math.inf:
            used += f", {state.supply.made} of {state.supply.allowed} proposals"
        rows = {
            "budget": used,
            "best": _best(self.archive),
            "evaluated": f"{done}, {60 * done / state.elapsed:.0f} a minute",
            "failed": _failures(self.archive),
            "spent": spent_line(self.archive),
            "gains": _gains(self.archive) if self.live else "",
        }
        self.show(rows, max(state.elapsed / state.budget, state.supply.made / max(state.supply.allowed, 1)))


class SuiteProgress(Display):
    def update(self, state: State, tasks: Sequence[Task]) -> None:
        interrupts.checkpoint()
        if not self.is_due(state.elapsed):
            return
        bests = {task.name: task.standing.best for task in tasks}
        running = (f"{each.task.name} ({bests[each.task.name] or 'no result yet'})" for each in state.running)
        results = sum(map(bool, bests.values()))
        rows = {
            "budget": _used(state.elapsed, state.budget),
            "tasks": f"{results} of {len(tasks)} have a result",
            "running": ("\n" if self.live else ", ").join(running),
            "spent": _spent([task.standing.spent for task in tasks]),
        }
        self.show(rows, state.elapsed / state.budget or results / max(len(tasks), 1))


def _panel(rows: dict[str, str], share: float) -> RenderableType:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(no_wrap=True, overflow="ellipsis")
    table.add_row("", ProgressBar(total=1, completed=share, width=50))
    for name, text in rows.items():
        if text:
            table.add_row(name, Text(plain(text), style="bold" if name == "best" else ""))
    return table


def _best(archive: Archive) -> str:
    leader = archive.leader()
    if not (leader and (machine := archive.timed_on(leader))):
        return "none confirmed yet"
    where = f" on the earlier {machine.name}" if machine != archive.machine else ""
    return best_line(
        leader.id, archive.reported(leader), archive.brief.baseline_name, machine.floor_us, where
    )


def _failures(archive: Archive) -> str:
    kinds = (*FAILURES, "infra_error", "duplicate")
    return ", ".join(f"{count} {status}" for status, count in archive.counts().items() if status in kinds)


def spent_line(archive: Archive) -> str:
    return _spent([reading.spending(archive.store)])


def _spent(runs: Sequence[stored.Spending]) -> str:
    costs = [each.cost for each in runs if each.cost is not None]
    cost = f", ${sum(costs):.{2 if sum(costs) >= 0.1 else 4}f}" if costs else ""
    return f"{sum(each.tokens for each in runs):,} tokens{cost}" if any(each.replies for each in runs) else ""


def _gains(archive: Archive) -> str:
    gains = reading.latest_promotions(archive.store, 3)
    return "\n".join(f"{microseconds(archive.time_at_home(gain))}  {gain.caption}" for gain in gains)


def _used(elapsed: float, budget: float) -> str:
    return _clock(elapsed) + (f" of {_clock(budget)}" if budget < math.inf else "")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
