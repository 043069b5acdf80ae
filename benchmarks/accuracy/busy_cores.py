"""With every core busy, is a kernel ever called faster than itself?

One spinning process runs on each core. The task is a small batch norm, whose threads then wait for
milliseconds for one another. Each check has the baseline as the program and as its rival, so it gives two
verdicts, and any `faster` is false.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from evolve.evaluator import device, formats
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge import busy_cores
from evolve.evaluator.protocol import Job, Problem

from ..helpers import cli

MODEL = """\
import torch


class Model(torch.nn.BatchNorm1d):
    pass


def get_inputs():
    return [torch.randn(32, 8)]


def get_init_inputs():
    return [8]
"""
SPIN = "import os, sys\nos.sched_setaffinity(0, [int(sys.argv[1])])\nwhile os.getppid() == {parent}: pass"
AT_ONCE = 4  # As in a run, checks start in parallel, and are timed one at a time.
VERDICTS = "faster", "too_close", "slower"


@contextlib.contextmanager
def every_core_busy() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            command = [sys.executable, "-c", SPIN.format(parent=os.getpid()), str(core)]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--checks", type=cli.count, default=100)
    parser.add_argument("--seconds", type=float, default=1800, help="stop early, and report")
    given = parser.parse_args()
    problem = Problem("batch_norm", "kernelbench", {"reference.py": MODEL})
    source = formats.get(problem.format).seeds(problem, "cpu")["the reference"]
    job, deadline = Job(source, "compare", rival=source), time.monotonic() + given.seconds
    with (
        contextlib.closing(Evaluator(problem, replace(device.CPU, slot=7))) as judge,  # With its own lock.
        every_core_busy(),
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        checks = pool.map(
            lambda _: judge.evaluate(job) if time.monotonic() < deadline else None, range(given.checks)
        )
        results = [result for result in checks if result]
    table = cli.Tables(judge.machine.name, given.json)
    table.table(f"{len(results)} checks of a kernel against itself", "As", *VERDICTS)
    for role, counts in {
        "the rival": Counter(result.comparison and result.comparison.verdict for result in results),
        "the baseline": Counter(result.verdict for result in results),
    }.items():
        table.row(role, *(counts[verdict] for verdict in VERDICTS))
    table.note(f"{sum(busy_cores.WARNING in result.warnings for result in results)} warned of the load.")
    for failure, count in Counter(each.reason for each in results if each.status != "ok").items():
        table.note(f"{count} gave no verdict: {failure}")


if __name__ == "__main__":
    cli.run(main)
