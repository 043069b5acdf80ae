"""Does a run slow down as it grows? Needs no GPU.

Two kinds of archive are grown through `Archive.add` and `Archive.record`, with made-up times: one in which
each candidate is a model's new structure, and one in which all are settings of one structure. In each, a step
is timed at both sizes in turn: choose a parent, propose, and record a result, with every commit synced. Then
a real `evolve resume` makes six proposals, with a scripted endpoint, the tuner and a judge on the CPU.
"""

from __future__ import annotations

import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from evolve.evaluator.protocol import Brief, Machine, Result, UsageError
from evolve.programs import program
from evolve.proposers.agent import Study
from evolve.proposers.tuner.proposer import Tuner
from evolve.run import Run
from evolve.search.archive import Archive
from evolve.search.evaluations import job
from evolve.search.promotion import Promotion
from evolve.search.snapshot import EvalRequest
from evolve.settings import Settings
from evolve.storage import reading
from evolve.storage.records import Candidate, Ticket
from evolve.storage.store import Store

from ..helpers import cli, scripted
from ..helpers.programs import ROOT

KNOBS = "ABCDEF"
SEED = "".join(f"{name} = 0  # knob: {', '.join(map(str, range(10)))}\n" for name in KNOBS)
SEED += (SUM := "\n\ndef custom_kernel(data):\n    return data[0].sum()\n")
SHAPES = ("many structures", "one structure")


class Grown:
    """A run, with what a search does to it."""

    def __init__(self, folder: Path) -> None:
        self.archive, self.chance = Archive(Store(folder)), random.Random(0)
        self.store, self.seed = (
            self.archive.store,
            reading.best_seed(self.archive.store) or self.archive.queue(1)[0],
        )
        self.study, self.tuner = Study(self.archive, Settings()), Tuner(self.archive, Settings(random_seed=0))
        self.promotion = Promotion(self.archive)

    @classmethod
    def found(cls, folder: Path) -> Grown:
        (seed := folder / "seed.py").write_text(SEED)
        run = cls(Run.create(folder, task="vectorsum", gpu="cpu", seed_file=seed).folder)
        brief = Brief("vectorsum", "Sum a vector.", "one size", "torch.sum", None)
        run.archive.move_to(Machine("cpu", "Made-up CPU", "", {}, baseline_us=1000), brief)
        for mode in ("screen", "confirm"):
            run.archive.record(run.seed, mode, run.result(3000))
        return run

    def result(self, time_us: float | None = None) -> Result:
        """Most are hopeless or wrong, and the best falls ever more slowly."""
        if time_us is None and self.chance.random() < 0.2:
            return Result("wrong", "made up")
        time_us = time_us or 3000 + 30_000 * self.chance.random()
        return Result("ok", time_us=time_us, error_us=10, baseline_us=1000, host_us=10, samples=4)

    def grow(self, shape: str, size: int) -> None:
        ticket = self.study.ask()
        with self.store.batch():
            for number in range(self.store.next_number(Candidate), size + 1):
                if shape == "one structure":
                    digits = map(int, f"{number * 7919 % 10**6:06}")
                    source = program.with_knobs(SEED, dict(zip(KNOBS, digits, strict=True)))
                    child = self.archive.add(source, "tuner", "", self.seed)
                else:
                    source, count = (
                        f"K = 0  # knob: 0, 1, 2, 3, 4\nMARK = {number}{SUM}",
                        self.store.next_number(Ticket),
                    )
                    ticket = self.store.save(
                        replace(ticket, number=count, id=f"t{count}", reply=source, repairs=0)
                    )
                    child = self.archive.add(source, "llm", f"Idea {number}.", self.seed, ticket)
                self.archive.record(child, "screen", self.result())

    def llm_step(self) -> None:
        ticket = self.study.ask()
        self._judge(
            self.study.tell(ticket.id, f"An idea.\n```python\n{SEED}NEW = {ticket.number}\n```", "llm")
        )

    def tuner_step(self) -> None:
        if not self.tuner.propose():
            raise UsageError("The tuner has nothing left to try. Give a smaller --large.")
        self._judge(self.archive.queue(1)[0])

    def _judge(self, candidate: Candidate) -> None:
        job(self.archive, Settings(), request := EvalRequest(candidate, "screen"))
        self.promotion.record(request, self.result())
        self.promotion.lead()


def milliseconds(step: Callable[[], None]) -> float:
    started = time.perf_counter()
    step()
    return 1000 * (time.perf_counter() - started)


def steps(table: cli.Tables, shape: str, runs: list[Grown], count: int) -> None:
    for path, step in (("the tuner's", Grown.tuner_step), ("the LLM's", Grown.llm_step)):
        times = [[milliseconds(step.__get__(run)) for run in runs] for _ in range(count + 1)]
        small, large = map(fmean, zip(*times[1:], strict=True))
        table.row(shape, path, small, large, large / small, times[0][1], os.getloadavg()[0])


def resume(folder: Path, url: str) -> tuple[float, float, float]:
    """The seconds until its first job starts and until it ends, and its peak memory in MB."""
    command = [sys.executable, "-m", "evolve", "resume", str(folder), "--iterations=6", f"--base-url={url}"]
    started, first, peak = time.monotonic(), 0.0, 0.0
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            if "torch.sum" in line:  # The machine's description, printed just before the first job.
                first = time.monotonic() - started
                break
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = float(status.split("VmHWM:")[1].split()[0]) / 1000 if "VmHWM:" in status else peak
            time.sleep(0.05)
    if process.returncode or not first:
        raise UsageError("The run did not resume. Try `evolve doctor`.")
    return first, time.monotonic() - started, peak


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--small", type=cli.count, default=1000)
    parser.add_argument("--large", type=cli.count, default=100_000)
    parser.add_argument("--steps", type=cli.count, default=200)
    given = parser.parse_args()
    table, sizes = cli.Tables("CPU", given.json), (given.small, given.large)
    with scripted.scratch() as folder, scripted.endpoint() as model:
        runs: dict[str, list[Grown]] = {}
        for shape in SHAPES:
            (large := Grown.found(folder)).grow(shape, given.small)
            small = Grown(shutil.copytree(large.store.folder, folder / shape))
            large.grow(shape, given.large)
            runs[shape] = [small, large]
        os.sync()
        columns = *(f"At {size:,}" for size in sizes), "Ratio", "The first, when large", "Load"
        table.table("Mean ms for a step", "Archive", "Path", *columns)
        for shape in SHAPES:
            steps(table, shape, runs[shape], given.steps)
        table.table(
            "evolve resume", "Archive", "Candidates", "First job, s", "End, s", "Peak memory, MB", "Load"
        )
        for shape in SHAPES:
            for size, run in zip(sizes, runs[shape], strict=True):
                table.row(shape, size, *resume(run.store.folder, model.url), os.getloadavg()[0])


if __name__ == "__main__":
    cli.run(main)
