"""One run's candidates: as a table, as CSV and as JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from ..evaluator.protocol import Status, UsageError
from ..report.standings import Standings, caption
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import FAILURES, Candidate
from ..storage.store import Store
from ..support.text import machine_line, microseconds, other_baselines
from . import layout, terminal
from .documents import run_json

ROWS = 20
LEGEND = (
    "screened: timed once, briefly. confirmed: timed again on fresh inputs. best: the confirmed winner,\n"
    "which only a gain beyond the noise displaces. ± is the 95% interval."
)


@dataclass(frozen=True)
class Choice:
    """The filters of `show`. Each status or origin may be a comma-separated list."""

    statuses: list[str]
    origins: list[str]
    limit: int | None

    def select(self, store: Store) -> tuple[list[Candidate], int]:
        """By rank, and how many there are without the limit."""
        statuses = _words(self.statuses, "status", (*get_args(Status), "failed", "confirmed"))
        statuses += FAILURES if "failed" in statuses else ()
        origins = _words(self.origins, "origin", reading.origins(store))
        return reading.matching(store, statuses, origins, self.limit)


def _words(given: list[str], what: str, known: Sequence[str]) -> list[str]:
    spellings = {word.lower(): word for word in known}
    words = [word.strip().lower() for text in given for word in text.split(",")]
    if unknown := [word for word in words if word not in spellings]:
        raise UsageError(f"There is no {what} {unknown[0]!r}. Choose from: {', '.join(known)}.")
    return [spellings[word] for word in words] or list(known)


def ranking(archive: Archive, choice: Choice, everything: bool) -> None:
    choice = replace(choice, limit=None if everything else choice.limit or ROWS)
    with reading.snapshot(archive.store):
        standings, (chosen, total) = Standings(archive), choice.select(archive.store)
        heading, rows = _heading(standings), [_row(standings, candidate) for candidate in chosen]
    terminal.say(heading)
    if not rows:
        terminal.say("\nNo candidate matches." if standings.counts else "")
        return
    titles = ["rank", "id", "time", "vs best", "standing", "origin", "note or reason"]
    terminal.say("\n" + layout.table([titles, *rows], right=(0, 2, 3)) + "\n")
    if any(candidate.status == "ok" for candidate in chosen):
        terminal.say(LEGEND)
    if total > len(rows):
        terminal.say(
            f"{len(rows)} of {total:,} are shown: --all gives the rest, --status failed the failures."
        )


def _heading(standings: Standings) -> str:
    machine, brief = standings.machine, standings.brief
    counts = ", ".join(f"{count:,} {status}" for status, count in standings.counts.items())
    lines = [
        f"Run: {standings.store.folder}",
        machine_line(machine, brief)
        if machine and brief
        else f"{standings.task} for the {standings.gpu}: nothing has been timed yet.",
        f"Best: {standings.best_line()}.",
        *other_baselines(standings.result, standings.baseline_name),
        *(
            layout.case_times(standings.result)
            if brief and brief.entry_point and standings.result.cases
            else ()
        ),
        *filter(None, [standings.no_gain]),
        *(f"Warning: {warning}." for warning in standings.result.warnings),
        f"Candidates: {counts or 'none'}.",
    ]
    if standings.unevaluated:
        lines.append(f"Not evaluated yet: {standings.unevaluated:,}. `evolve resume` evaluates them.")
    if usage := standings.model_usage():
        lines.append(f"Models: {usage}.")
    if len(standings.machines) > 1:
        lines.append("Several GPUs or library versions gave these times, so ranks go by speed-up.")
    return "\n".join(lines)


def _row(standings: Standings, candidate: Candidate) -> list[str]:
    standing, behind = standings.standing(candidate), standings.behind_best(candidate)
    return [
        str(standings.ranks.get(candidate.id, "")),
        candidate.id,
        microseconds(candidate.time_us, candidate.error_us),
        "" if behind is None else f"{behind:+.2%}",
        standing,
        candidate.origin,
        standings.remark(candidate) + caption(candidate),
    ]


def as_json(archive: Archive, choice: Choice) -> None:
    with reading.snapshot(archive.store):
        chosen, _ = choice.select(archive.store)
        document = run_json(archive, sorted(chosen, key=lambda candidate: candidate.number))
    terminal.say_json(document)


def as_csv(archive: Archive, choice: Choice) -> None:
    fields = ("id", "parent", "origin", "status", "time_us", "error_us", "score", "digest", "note", "reason")
    rows: list[list[object]] = [["rank", "standing", "card", *fields, "knobs"]]
    with reading.snapshot(archive.store):
        standings, (chosen, _) = Standings(archive), choice.select(archive.store)
    for candidate in chosen:
        place = standings.ranks.get(candidate.id), standings.standing(candidate), standings.gpu_of(candidate)
        knobs = json.dumps(candidate.knobs, ensure_ascii=False)
        rows.append([*place, *(getattr(candidate, field) for field in fields), knobs])
    layout.say_csv(rows)
