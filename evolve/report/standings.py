"""Where each candidate stands, and how far its time can be trusted."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from ..evaluator.protocol import Machine, Result
from ..search.archive import Archive
from ..storage.records import FAILURES, Candidate
from ..support.text import best_line, no_gain

RANKED = "ORDER BY CASE status WHEN 'ok' THEN score END NULLS LAST, number"  # A rejected one may have a time.
RANKS = "SELECT id FROM candidates WHERE status = 'ok' ORDER BY score, number"
CONFIRMED = "SELECT candidate FROM evaluations WHERE mode = 'confirm' AND status = 'ok'"
VERDICTS = """
    SELECT candidate, json_extract(result_json, '$.comparison.verdict') FROM evaluations
    WHERE rival = ? AND status = 'ok' ORDER BY number"""
TIMINGS = """
    SELECT candidate, machine FROM evaluations
    WHERE mode IN ('screen', 'confirm') AND status != 'infra_error' ORDER BY number"""

UNEVALUATED = ("queued", "infra_error")  # Neither right nor wrong yet: `evolve resume` evaluates both.
COMPILER_ERROR = re.compile(r"\berror(?: #[\w-]{1,12})? {0,8}:")  # As nvcc, NVRTC, ptxas and gcc write it.


class Standings:
    def __init__(self, archive: Archive) -> None:
        self.archive, self.store = archive, archive.store
        self.name = self.store.folder.resolve().name
        self.task = archive.problem.name
        # Until a judge has described the task, `Archive.brief` would import torch to do so.
        self.brief = replace(archive.brief, name=self.task) if self.store.get("brief") else None
        self.baseline_name = self.brief.baseline_name if self.brief else "the baseline"
        self.machine, self.leader = archive.machine, archive.leader()
        self.card = self.machine.name if self.machine else archive.gpu.upper()
        self.result = archive.result(self.leader) if self.leader else Result("queued")
        rows = self.store.rows
        self.counts = archive.counts()
        self.failed = sum(self.counts.get(status, 0) for status in FAILURES)
        self.unevaluated = sum(self.counts.get(status, 0) for status in UNEVALUATED)
        self.ranks = {id: rank for rank, (id,) in enumerate(rows(RANKS), 1)}
        self.no_gain = no_gain(self.result, self.baseline_name, archive.gpu)
        self.machines = {
            n: machine for (n,) in rows("SELECT number FROM machines") if (machine := archive.calibration(n))
        }
        self.verdicts: dict[str, str] = dict(rows(VERDICTS, self.leader and self.leader.id))
        self.confirmed = {id for (id,) in rows(CONFIRMED)}
        self._timed_on: dict[str, int] = dict(rows(TIMINGS)) if len(self.machines) > 1 else {}

    def timed_on(self, candidate: Candidate) -> Machine | None:
        if candidate.time_us is None:
            return None
        return self.machines.get(self._timed_on.get(candidate.id, 0), self.machine)

    def card_of(self, candidate: Candidate) -> str | None:
        """The card that gave its time. Where the run has had several of one name, with a number."""
        machine = self.timed_on(candidate)
        return self.title(machine) if machine else None

    def title(self, machine: Machine) -> str:
        alike = [other for other in self.machines.values() if other.name == machine.name]
        return f"{machine.name} #{alike.index(machine) + 1}" if len(alike) > 1 else machine.name

    def away(self, candidate: Candidate) -> str | None:
        """`card_of`, unless that is the home card."""
        return None if self.timed_on(candidate) is self.machine else self.card_of(candidate)

    def standing(self, candidate: Candidate) -> str:
        """`best`, `confirmed` or `screened` for a correct kernel, and its status for any other."""
        if candidate.status != "ok":
            return candidate.status
        if self.leader and candidate.id == self.leader.id:
            return "best"
        return "confirmed" if candidate.id in self.confirmed else "screened"

    def behind(self, candidate: Candidate) -> float | None:
        """How much longer than the best it takes, as a share."""
        return change(self.leader, candidate)

    def remark(self, candidate: Candidate) -> str:
        """What a reader must know to weigh its time."""
        card, verdict = self.away(candidate), self.verdicts.get(candidate.id)
        remarks = [f"on the {card}"] if card else []
        if verdict and (self.behind(candidate) or 0) < 0:
            remarks.append(f"beside the best: {verdict.replace('_', ' ')}")
        return f"({'; '.join(remarks)}) " if remarks else ""

    def spending(self) -> tuple[int, float | None]:
        """The tokens and the dollars that count against the run's limits. An unknown cost is None."""
        _, tokens, cost, *_ = self.store.get("spending", [0, 0, None])
        return tokens, cost

    def best_line(self) -> str:
        leader = self.leader
        if not (leader and leader.time_us and (machine := self.timed_on(leader))):
            return "none confirmed yet"
        where = f" on the {card}" if (card := self.away(leader)) else ""
        return best_line(leader.id, self.result, self.baseline_name, machine.floor_us, where)


def caption(candidate: Candidate) -> str:
    """What it is, or why it failed. A seed is known by its file's name, so that stays."""
    if candidate.reason and candidate.origin == "seed":
        return f"{candidate.note}: {cause(candidate)}"
    return cause(candidate) or candidate.note


def cause(candidate: Candidate) -> str:
    """Its reason. Of a build's log, the line with the error, which a cut from the start would lose."""
    reason = candidate.reason or ""
    if candidate.status != "compile_error":
        return reason
    lines = reason.split("\n")
    for line in lines:
        if error := COMPILER_ERROR.search(line):
            return line[max(0, error.start() - 40) :].strip()
    # Python and Triton quote the source, point into it with carets, and only then name the error.
    pointers = [index for index, line in enumerate(lines[:-1]) if "^" in line and not line.strip(" ^~")]
    return lines[pointers[-1] + 1].strip() or reason if pointers else reason


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


def change(before: Candidate | None, after: Candidate) -> float | None:
    """In time, as a share: negative is faster. It goes by scores, which hold from one card to another."""
    if before and before.status == after.status == "ok" and before.score and after.score:
        return after.score / before.score - 1
    return None


@contextlib.contextmanager
def snapshot(archive: Archive) -> Iterator[None]:
    """The archive stands still meanwhile. A search waits for it, so do nothing in here but read."""
    archive.store.execute("BEGIN")
    try:
        yield
    finally:
        archive.store.execute("ROLLBACK")
