"""How a search is going: a live panel on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Self

from ..proposers.agent import spending
from ..search.archive import Archive
from ..search.snapshot import Snapshot
from ..storage import reading
from ..storage.records import FAILURES
from ..support.text import best_line, microseconds, plain
from . import interrupts, terminal

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

PANEL_SECONDS, LINE_SECONDS = 0.5, 15.0


class Progress:
    def __init__(self, archive: Archive) -> None:
        self.archive, self.shown, self.before = archive, 0.0, reading.count_screenings(archive.store)
        self.live: Live | None = None
        self.state = Snapshot(0)  # The latest.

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

    def update(self, state: Snapshot) -> None:
        interrupts.checkpoint()
        self.state = state
        # A log gets ever fewer lines, so that a night's run stays readable.
        pause = PANEL_SECONDS if self.live else max(LINE_SECONDS, min(state.elapsed / 10, 300))
        if state.elapsed < self.shown + pause:
            return
        self.shown = state.elapsed
        done = reading.count_screenings(self.archive.store) - self.before
        used = _clock(state.elapsed) + (f" of {_clock(state.budget)}" if state.budget < math.inf else "")
        if 0 < state.supply.allowed < math.inf:
            used += f", {state.supply.made} of {state.supply.allowed} proposals"
        rows = {
            "budget": used,
            "best": _best(self.archive),
            "evaluated": f"{done}, {60 * done / state.elapsed:.0f} a minute",
            "failed": _failures(self.archive),
            "spent": spent_line(self.archive),
        }
        if self.live:
            share = max(state.elapsed / state.budget, state.supply.made / max(state.supply.allowed, 1))
            self.live.update(_panel(rows | {"gains": _gains(self.archive)}, share), refresh=True)
        else:
            terminal.say(" | ".join(f"{name} {text}" for name, text in rows.items() if text))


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
    spent = spending(archive)
    cost = (
        "" if spent.cost is None else f", ${spent.cost:.2f}" if spent.cost >= 0.1 else f", ${spent.cost:.4f}"
    )
    return f"{spent.tokens:,} tokens{cost}" if spent.replies else ""


def _gains(archive: Archive) -> str:
    gains = reading.latest_promotions(archive.store, 3)
    return "\n".join(f"{microseconds(archive.time_at_home(gain))}  {gain.caption}" for gain in gains)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
