"""A run's results: the headline, the winner's lineage, the grid, the failures and each proposer's yield."""

import bisect
import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..evaluator.protocol import CaseTime, Json, UsageError
from ..programs import features
from ..storage.records import FAILURES, Candidate
from .evidence import gigabytes_per_second
from .history import History
from .standings import UNEVALUATED, cause, change

REASONS = 8


def headline(run: History) -> Json | None:
    leader, result = run.leader, run.result
    if not (leader and leader.time_us):
        return None
    machine = run.timed_on(leader)
    case = next((case for case in result.cases if case.time_us == result.time_us), None)  # None for a mean.
    sanitized = [each.result for each in run.evaluations_of[leader.id] if each.mode == "sanitize"]
    seed = leader if leader.origin == "seed" else next(iter(run.seeds), None)
    return {
        "machine": machine,
        "seed": seed,
        "seed_us": seed and seed.score and machine and seed.score * (machine.baseline_us or 0),
        "sweep": is_sweep(result.cases),
        "over_seed": change(seed, leader),
        "over_floor": leader.time_us / machine.floor_us - 1 if machine and machine.floor_us else None,
        "rate": case and gigabytes_per_second(case.bytes_moved, case.time_us),
        "sanitized": next((each for each in reversed(sanitized) if each.status == "ok"), None),
        "found_at": bisect.bisect_right(run.screenings, leader.finished or 0),
    }


def is_sweep(cases: list[CaseTime]) -> bool:
    """Whether the cases are ever larger sizes, between which a line means something."""
    sizes = [case.bytes_moved or 0 for case in cases]
    return len(sizes) > 1 and all(0 < 1.2 * before < after for before, after in itertools.pairwise(sizes))


def story(run: History) -> list[Json]:
    """The steps from seed to winner. Each gain is over the last correct step, from paired timing if any."""
    steps: list[Json] = []
    parent, timed, known = None, None, list[str]()
    for step in run.best_lineage:
        used = known
        with contextlib.suppress(UsageError):  # Its own page says that its file is damaged.
            used = [technique.name for technique in features.techniques(run.archive.source(step))]
        comparisons = [
            each.result for each in run.evaluations_of[step.id] if timed and each.rival == timed.id
        ]
        paired = comparisons[-1].comparison if comparisons else None
        paired = paired if paired and paired.verdict != "rival_failed" else None
        steps.append(
            {
                "candidate": step,
                "change": -paired.gain if paired else change(timed, step),
                "error": paired and paired.error,
                "turned": _changed_knobs(parent, step) if parent else [],
                "added": [name for name in used if name not in known],
                "dropped": [name for name in known if name not in used],
            }
        )
        parent, timed, known = step, step if step.status == "ok" else timed, used
    return steps


def _changed_knobs(before: Candidate, after: Candidate) -> list[tuple[str, str, str]]:
    return [
        (name, repr(before.knobs[name]), repr(value))
        for name, value in after.knobs.items()
        if before.knobs.get(name, value) != value
    ]


def grid(run: History) -> Json:
    """The four axes of MAP-Elites, two for rows and two for columns. Only those with an elite are drawn."""
    cells: dict[tuple[str, ...], dict[tuple[str, ...], Candidate]] = defaultdict(dict)
    for elite in run.elites:
        words = tuple(elite.cell.split())
        if (best := run.by_id[elite.best]).status == "ok":
            cells[words[:2]][words[2:]] = best
    columns = sorted({column for row in cells.values() for column in row})
    rows = sorted(cells.items(), key=lambda row: (row[0][0], features.KERNEL_COUNTS.get(row[0][1], 0)))
    return {"axes": features.AXES, "columns": columns, "rows": rows}


def failures(run: History, statuses: Sequence[str]) -> list[list[Candidate]]:
    """The commonest reasons. Those that differ only in their numbers are one."""
    kinds: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
    for candidate in run.candidates:
        if candidate.status in statuses:
            kinds[candidate.status, re.sub(r"-?\d[\d.e+-]*", "", gist(cause(candidate)))].append(candidate)
    return sorted(kinds.values(), key=len, reverse=True)[:REASONS]


def gist(text: str | None) -> str:
    words = " ".join((text or "")[:600].split())
    return words if len(words) <= 240 else words[:239] + "…"


@dataclass
class Yield:
    proposals: int = 0
    unevaluated: int = 0
    duplicates: int = 0
    correct: int = 0
    failed: int = 0
    improved: int = 0  # Faster than the parent, even if only by noise.
    bests: int = 0
    saved: float = 0.0  # The share of the time that its new bests took off, compounded.
    seconds: float = 0.0
    tokens: int = 0
    cost: float | None = None


def yields(run: History) -> dict[str, dict[str, Yield]]:
    def operator(candidate: Candidate) -> str:
        request = run.request(candidate)
        return request.operator if request else "knobs" if candidate.origin == "tuner" else candidate.origin

    return {"proposer": _tally(run, run.maker), "operator": _tally(run, operator)}


def _tally(run: History, key: Callable[[Candidate], str]) -> dict[str, Yield]:
    tallies: dict[str, Yield] = defaultdict(Yield)
    for candidate in run.candidates:
        if candidate.parent is None:
            continue
        tally = tallies[key(candidate)]
        tally.proposals += 1
        tally.unevaluated += candidate.status in UNEVALUATED
        tally.duplicates += candidate.status == "duplicate"
        tally.correct += candidate.status == "ok"
        tally.failed += candidate.status in FAILURES
        tally.improved += (change(run.by_id[candidate.parent], candidate) or 0) < 0
        for evaluation in run.evaluations_of[candidate.id]:
            result = evaluation.result
            tally.seconds += result.seconds
            if evaluation.promoted and candidate.status == "ok":
                tally.bests += 1
                tally.saved += (1 - tally.saved) * (result.comparison.gain if result.comparison else 0)
        if request := run.request(candidate):
            tally.tokens += request.tokens
            tally.cost = tally.cost if request.cost is None else (tally.cost or 0) + request.cost
    return dict(sorted(tallies.items(), key=lambda item: (-item[1].saved, -item[1].proposals)))
