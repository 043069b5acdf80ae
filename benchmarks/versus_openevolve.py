"""What does the search itself cost, beside OpenEvolve's? On the CPU target, with scripted replies.

rate: both start from one seed, get the same programs from the same endpoint, and have them screened by a warm
judge of ours, one at a time. The clock runs from the first proposal's verdict to the last's, so neither pays
for its start-up. Only evolve confirms its leaders: that time is in its rate, and is taken out of the next
column. OpenEvolve runs with one worker, its default, and with more, which prepare while another evaluates.

overhead: what evolve's own process spends on a proposal, early and late in one long search. The judge and the
endpoint are in other processes. The total is the loop's wall time when it is not waiting for either, so with
the disk's time, plus the CPU time of the threads that talk to them.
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

from evolve.budget import Budget
from evolve.evaluator.client import Evaluator
from evolve.evaluator.device import CPU
from evolve.evaluator.protocol import Job, Json, Result, UsageError
from evolve.run import Run

from . import scripted, sheet

WORKERS = (1, 4)
WINDOW, WARM_UP = 50, 20  # Proposals. The first few pay for imports and templates.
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


def figures(verdicts: list[Verdict]) -> tuple[float, float, int, float, float]:
    """A minute, and that without confirmations; their count; the ms of a screening, and idle for each."""
    ends = [verdict.at for verdict in verdicts if verdict.mode == "screen"]
    first, last = ends[1], ends[-1]
    screenings, confirmations = (
        [each.result.seconds for each in verdicts if each.mode == mode and first < each.at <= last]
        for mode in ("screen", "confirm")
    )
    count, seconds, busy = len(screenings), last - first, sum(screenings)
    rest = seconds - sum(confirmations)
    each_ms = 1000 / count
    return (
        60 * count / seconds,
        60 * count / rest,
        len(confirmations),
        busy * each_ms,
        (rest - busy) * each_ms,
    )


def rate(table: sheet.Sheet, python: Path, proposals: int, reply_seconds: float, rounds: int) -> None:
    scripted.call("Importing OpenEvolve (pip install openevolve)", python, "-c", "import openevolve")
    sides: dict[str, Callable[[int, float], list[Verdict]]] = {"evolve": ours}
    sides |= {f"OpenEvolve, workers: {n}": functools.partial(theirs, python, n) for n in WORKERS}
    columns = (
        "A minute",
        "Without confirmations",
        "Confirmations",
        "Screening, ms",
        "Judge idle, ms",
        "Load",
    )
    table.table(f"Evaluations of {proposals} proposals, {reply_seconds} s a reply", "Search", *columns)
    names, rows = list(sides), {name: list[tuple[float, ...]]() for name in sides}
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            rows[name].append((*figures(sides[name](proposals, reply_seconds)), os.getloadavg()[0]))
            table.row(name, *rows[name][-1])
    table.table("The medians", "Search", *columns)
    for name in names:
        table.row(name, *map(median, zip(*rows[name], strict=True)))


def overhead(table: sheet.Sheet, late: int) -> None:
    apart = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with scripted.scratch() as folder, scripted.endpoint() as model, apart:
        clocks = apart.submit(_clocked_search, folder, model.url, late + WINDOW + WARM_UP).result()
    table.table("evolve's ms for a proposal", "Proposals", "The loop", "Other threads", "Total", "Of it, CPU")
    for start in sorted({WARM_UP, max(WARM_UP, late // 2), max(WARM_UP, late)}):
        before, after = clocks[start], clocks[start + WINDOW]
        loop, threads, cpu = (1000 * (b - a) / WINDOW for a, b in zip(before, after, strict=True))
        table.row(f"{start + 1} to {start + WINDOW}", loop, threads, loop + threads, cpu)
    table.note(f"Load: {os.getloadavg()[1]:.1f} over five minutes.")


def _clocked_search(folder: Path, url: str, proposals: int) -> list[tuple[float, float, float]]:
    """At each proposal: the seconds so far of the loop at work, of the other threads, and of the CPU."""
    clocks: list[tuple[float, float, float]] = []
    waited = 0.0

    def wait(*arguments: Any) -> None:
        nonlocal waited
        started = time.monotonic()
        futures.wait(*arguments)
        waited += time.monotonic() - started

    def watch(budget: Budget) -> None:
        cpu = time.process_time()
        now = time.monotonic() - waited, cpu - time.thread_time(), cpu
        clocks.extend([now] * (budget.made + 1 - len(clocks)))

    options = scripted.options(url, proposals)
    run = Run.create(folder / "runs", **options)
    with mock.patch("evolve.loop.wait", wait):
        run.search(watch, **options)
    scripted.require_correct("evolve", [candidate.status for candidate in run.candidates], proposals)
    return clocks


def main() -> None:
    parser = sheet.options(__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    beside = parts.add_parser("rate", help="evaluations a minute, on each side")
    beside.add_argument("python", type=Path, help="a Python that has openevolve")
    beside.add_argument("--proposals", type=sheet.count, default=60)
    beside.add_argument("--reply-seconds", type=sheet.count, default=0)
    beside.add_argument("--rounds", type=sheet.count, default=3)
    alone = parts.add_parser("overhead", help="evolve's own time for a proposal")
    alone.add_argument("--late", type=sheet.count, default=1000, help="proposals before the last look")
    given = parser.parse_args()
    table = sheet.Sheet("CPU", given.json)
    if given.part == "overhead":
        overhead(table, given.late)
    elif given.proposals < 2:
        raise UsageError("A rate needs two verdicts. Give --proposals 2 or more.")
    else:
        rate(table, given.python.absolute(), given.proposals, given.reply_seconds, given.rounds)


if __name__ == "__main__":
    sheet.run(main)
