"""What does the search itself cost, beside OpenEvolve's? On the CPU target, with scripted replies.

rate: both start from one seed, get the same programs from the same endpoint, and have them screened by a warm
judge of ours, one at a time. The clock runs from the first proposal's verdict to the judge's last, so neither
pays for its start-up. Only evolve confirms its leaders. A confirmation counts as an evaluation but not as a
program, and a third rate leaves its time out. OpenEvolve runs with one worker, its default, and with more,
which prepare while they wait.

overhead: what evolve's own process spends on a proposal, in a new run and once its archive is large. The
judge and the endpoint are in other processes. The total is the loop's wall time when it waits for neither, so
with the disk's time, plus the CPU time of the threads that talk to them. It is taken twice: beside a judge at
work, which adds polling and competes for the cores, and with the judge's first verdict repeated at once.
"""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from evolve.evaluator.client import Evaluator
from evolve.evaluator.device import CPU
from evolve.evaluator.protocol import Job, Json, Result, UsageError
from evolve.proposers.agent import Study
from evolve.run import Run
from evolve.search.archive import Archive
from evolve.search.snapshot import Snapshot
from evolve.settings import Settings
from evolve.storage.records import Ticket
from evolve.storage.store import Store

from ..helpers import cli, scripted

WINDOW, WARM_UP = 40, 20  # Proposals. The first pay for imports and templates, and fill the queue.
RATE_COLUMNS = (
    *("Evaluations a minute", "Programs a minute", "Without confirmations", "Confirmations"),
    *("Screening, ms", "Judge idle, ms", "Load"),
)
EVALUATE = """
import json
import socket


def evaluate(program_path):
    with socket.socket(socket.AF_UNIX) as judge, open(program_path, "rb") as program:
        judge.connect({address!r})
        judge.sendall(program.read())
        judge.shutdown(socket.SHUT_WR)
        return json.load(judge.makefile())
"""


@dataclass(frozen=True)
class Verdict:
    at: float
    mode: str
    result: Result


def ours(proposals: int, reply_seconds: float) -> list[Verdict]:
    _, evaluations = scripted.search(proposals, reply_seconds)
    return [Verdict(each.finished, each.mode, each.result) for each in evaluations]


def theirs(python: Path, workers: int, proposals: int, reply_seconds: float) -> list[Verdict]:
    with (
        scripted.scratch() as folder,
        scripted.endpoint(reply_seconds) as model,
        _judge(address := str(folder / "judge")) as verdicts,
    ):
        (evaluate := folder / "evaluate.py").write_text(EVALUATE.format(address=address))
        (config := folder / "config.yaml").write_text(json.dumps(_config(model.url, workers, proposals)))
        files = (scripted.SEED, evaluate, "--config", config, "--output", folder / "output")
        scripted.call("OpenEvolve", python, "-m", "openevolve.cli", *files)
    scripted.require_correct("OpenEvolve", [verdict.result.status for verdict in verdicts], proposals)
    return verdicts


def _config(url: str, workers: int, proposals: int) -> Json:
    return {
        "max_iterations": proposals,
        "log_level": "WARNING",
        "diff_based_evolution": False,
        "llm": {"api_base": url, "api_key": "unused", "models": [{"name": "scripted"}]},
        "evaluator": {"parallel_evaluations": workers, "cascade_evaluation": False},
    }


@contextlib.contextmanager
def _judge(address: str) -> Iterator[list[Verdict]]:
    """Screens one program at a time, and drops a clear loser early, as it does for evolve."""
    verdicts: list[Verdict] = []

    class Screening(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            bar = min(filter(None, (verdict.result.score for verdict in verdicts)), default=None)
            result = judge.evaluate(Job(self.rfile.read().decode(), bar=bar))
            verdicts.append(Verdict(time.monotonic(), "screen", result))
            self.wfile.write(json.dumps({"combined_score": result.speedup or 0.0}).encode())

    with (
        contextlib.closing(Evaluator("vectorsum", CPU)) as judge,
        socketserver.UnixStreamServer(address, Screening) as server,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield verdicts
        finally:
            server.shutdown()


def figures(verdicts: list[Verdict]) -> tuple[float, ...]:
    """The figures of `RATE_COLUMNS`, but for the load."""
    first = [verdict.at for verdict in verdicts if verdict.mode == "screen"][1]
    jobs = [verdict for verdict in verdicts if verdict.at > first]
    screenings = [job for job in jobs if job.mode == "screen"]
    count, seconds, screening = len(screenings), jobs[-1].at - first, _busy(screenings)
    idle = seconds - _busy(jobs)
    rates = 60 * len(jobs) / seconds, 60 * count / seconds, 60 * count / (screening + idle)
    return *rates, len(jobs) - count, 1000 * screening / count, 1000 * idle / count


def _busy(jobs: list[Verdict]) -> float:
    """The judge has one job at a time."""
    return sum(job.result.seconds for job in jobs)


def rate(
    table: cli.Tables, python: Path, workers: list[int], proposals: int, reply_seconds: float, rounds: int
) -> None:
    scripted.call("Importing OpenEvolve (pip install openevolve)", python, "-c", "import openevolve")
    sides: dict[str, Callable[[int, float], list[Verdict]]] = {"evolve": ours}
    sides |= {f"OpenEvolve, workers: {n}": functools.partial(theirs, python, n) for n in workers}
    table.table(f"Evaluations of {proposals} proposals, {reply_seconds} s a reply", "Search", *RATE_COLUMNS)
    names, rows = list(sides), {name: list[tuple[float, ...]]() for name in sides}
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            rows[name].append((*figures(sides[name](proposals, reply_seconds)), os.getloadavg()[0]))
            table.row(name, *rows[name][-1])
    table.table("The medians", "Search", *RATE_COLUMNS)
    for name in names:
        table.row(name, *map(median, zip(*rows[name], strict=True)))


def overhead(table: cli.Tables, late: int) -> None:
    table.table(
        "evolve's ms for a proposal",
        "The judge",
        "After",
        "The loop",
        "Other threads",
        "Total",
        "CPU",
        "Load",
    )
    apart = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with scripted.scratch() as folder, scripted.endpoint() as model, apart:
        options = scripted.options(model.url, WARM_UP + WINDOW)
        run = Run.create(folder / "runs", **options)
        for size in (0, late):
            before = _fill(run, size)
            for judge in ("works", "answers at once"):
                loop, threads, cpu = apart.submit(
                    _clocked_search, run.folder, options, judge == "works"
                ).result()
                table.row(judge, before + WARM_UP, loop, threads, loop + threads, cpu, os.getloadavg()[0])
                before += WARM_UP + WINDOW
        scripted.require_correct("evolve", [c.status for c in run.candidates], before)


def _fill(run: Run, size: int) -> int:
    """Grow the archive by ask and tell, with the leader's result for each. Returns its count of proposals."""
    with contextlib.closing(Store(run.folder)) as store:
        archive = Archive(store)
        study, leader = Study(archive, Settings()), archive.leader()
        for number in range(store.next_number(Ticket), size + 1):
            assert leader
            candidate = study.tell(study.ask().id, scripted.reply(2 * number + 1), "llm")
            archive.record(candidate, "screen", archive.result(leader))
        return store.next_number(Ticket) - 1


def _clocked_search(folder: Path, options: Json, judged: bool) -> list[float]:
    """The ms for a proposal of the loop at work, of the other threads, and of the CPU."""
    clocks: dict[int, tuple[float, float, float]] = {}  # By the count of proposals made.
    waited = 0.0

    def wait(*arguments: Any) -> None:
        nonlocal waited
        started = time.monotonic()
        futures.wait(*arguments)
        waited += time.monotonic() - started

    def watch(state: Snapshot) -> None:
        cpu = time.process_time()
        clocks.setdefault(state.supply.made, (time.monotonic() - waited, cpu - time.thread_time(), cpu))

    evaluate, verdicts = Evaluator.evaluate, list[Result]()

    def repeat(judge: Evaluator, job: Job) -> Result:
        verdicts[:] = verdicts or [evaluate(judge, job)]
        return verdicts[0]

    with (
        mock.patch("evolve.search.loop.wait", wait),
        mock.patch.object(Evaluator, "evaluate", evaluate if judged else repeat),
    ):
        Run(folder).search(watch, **options)
    first, last = min(made for made in clocks if made >= WARM_UP), max(clocks)
    return [1000 * (b - a) / (last - first) for a, b in zip(clocks[first], clocks[last], strict=True)]


def main() -> None:
    parser = cli.options(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    beside = parts.add_parser("rate", help="evaluations a minute, on each side")
    beside.add_argument("python", type=Path, help="a Python that has openevolve")
    beside.add_argument("--workers", type=cli.count, nargs="+", default=[1, 4], help="OpenEvolve's")
    beside.add_argument("--proposals", type=cli.count, default=40)
    beside.add_argument("--reply-seconds", type=cli.count, default=0)
    beside.add_argument("--rounds", type=cli.count, default=3)
    alone = parts.add_parser("overhead", help="evolve's own time for a proposal")
    alone.add_argument("--late", type=cli.count, default=1000, help="proposals before the second look")
    given = parser.parse_args()
    table = cli.Tables("CPU", given.json)
    if given.part == "overhead":
        overhead(table, given.late)
    elif given.proposals < 2:
        raise UsageError("A rate needs two verdicts. Give --proposals 2 or more.")
    else:
        rate(
            table, given.python.absolute(), given.workers, given.proposals, given.reply_seconds, given.rounds
        )


if __name__ == "__main__":
    cli.run(main)
