"""Where each candidate stands, and how far its time can be trusted."""

import re
from dataclasses import replace

from ..evaluator.judge import stats
from ..evaluator.protocol import Machine, Result
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import FAILURES, Candidate
from ..support.text import best_line, no_gain, tf32_note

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
        self.gpu = self.machine.name if self.machine else archive.gpu.upper()
        self.result = archive.reported(self.leader) if self.leader else Result("queued")
        self.counts, self.spent = archive.counts(), reading.spending(self.store)
        self.failed = sum(self.counts.get(status, 0) for status in FAILURES)
        self.unevaluated = sum(self.counts.get(status, 0) for status in UNEVALUATED)
        self.ranks = reading.ranks(self.store)
        self.no_gain = no_gain(self.result, self.baseline_name)
        self.tf32_note = tf32_note(self.result, self.baseline_name)
        self.machines = {n: m for n in reading.machine_numbers(self.store) if (m := archive.calibration(n))}
        self._timed_on = reading.timing_machines(self.store) if len(self.machines) > 1 else {}
        passed = [each for each in reading.confirmations(self.store) if each.status == "ok"]
        self.confirmed = {each.candidate for each in passed}
        self._against_best = {e.candidate: e for e in passed if self.leader and e.rival == self.leader.id}

    def timed_on(self, candidate: Candidate) -> Machine | None:
        if candidate.time_us is None:
            return None
        return self.machines.get(self._timed_on.get(candidate.id, 0), self.machine)

    def gpu_of(self, candidate: Candidate) -> str | None:
        """The name of the GPU that timed it, with a number if the run has used several of that name."""
        machine = self.timed_on(candidate)
        return self.title(machine) if machine else None

    def title(self, machine: Machine) -> str:
        alike = [other for other in self.machines.values() if other.name == machine.name]
        return f"{machine.name} #{alike.index(machine) + 1}" if len(alike) > 1 else machine.name

    def other_gpu(self, candidate: Candidate) -> str | None:
        """The name of the GPU that timed it, unless that is the run's main GPU."""
        return None if self.timed_on(candidate) is self.machine else self.gpu_of(candidate)

    def standing(self, candidate: Candidate) -> str:
        """`best`, `confirmed` or `screened` for a correct kernel, and its status for any other."""
        if candidate.status != "ok":
            return candidate.status
        if self.leader and candidate.id == self.leader.id:
            return "best"
        return "confirmed" if candidate.id in self.confirmed else "screened"

    def behind_best(self, candidate: Candidate) -> float | None:
        """How much longer it takes than the best. The two are compared under one load, or by the baseline."""
        if not (self.leader and self.leader.score and self.result.score and candidate.score):
            return None
        if candidate.status != "ok" or candidate.id == self.leader.id:
            return None
        paired = self._against_best.get(candidate.id)
        if paired and paired.result.comparison and paired.result.comparison.rival_us:
            return -paired.result.comparison.gain
        load_changed = stats.load_differs(self.leader.score, self.result.score)  # In the best's confirmation.
        return candidate.score / (self.result.score if load_changed else self.leader.score) - 1

    def remark(self, candidate: Candidate) -> str:
        """Says if another GPU timed it, or why it is not the best although its time is lower."""
        remarks = [f"on the {gpu}"] if (gpu := self.other_gpu(candidate)) else []
        paired = self._against_best.get(candidate.id)
        if paired and paired.result.comparison and (change(self.leader, candidate) or 0) < 0:
            remarks.append(f"beside the best: {paired.result.comparison.verdict.replace('_', ' ')}")
        return f"({'; '.join(remarks)}) " if remarks else ""

    def model_usage(self) -> str:
        tokens, cost = self.spent.tokens, self.spent.cost
        price = "cost unknown" if cost is None else dollars(cost)
        return f"{tokens:,} tokens, {price}" if tokens or cost else ""

    def best_line(self) -> str:
        leader = self.leader
        if not (leader and leader.time_us and (machine := self.timed_on(leader))):
            return "none confirmed yet"
        where = f" on the {gpu}" if (gpu := self.other_gpu(leader)) else ""
        return best_line(leader.id, self.result, self.baseline_name, machine.floor_us, where)


def caption(candidate: Candidate) -> str:
    """What it is, or why it failed. A seed is known by its file's name, so that stays."""
    if candidate.reason and candidate.origin == "seed":
        return f"{candidate.note}: {cause(candidate)}"
    return cause(candidate) or candidate.note


def cause(candidate: Candidate) -> str:
    """Why it failed. For a compiler's log, only the line with the error."""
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
    """The relative change in time: negative is faster. It uses scores, which compare across GPUs."""
    if before and before.status == after.status == "ok" and before.score and after.score:
        return after.score / before.score - 1
    return None
