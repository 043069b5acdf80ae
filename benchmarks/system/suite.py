"""Whether a suite survives kill -9, resumes, and ends within its budget.

The tasks are small ones for the CPU, and a scripted endpoint always has another correct program, so only
the budget ends the suite. It is killed once while its runs are being made, and then at random moments.
`evolve resume` and the first command take turns to go on with it. The time is that of all the commands
together, measured from outside.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from evolve.cli import listing
from evolve.evaluator.protocol import UsageError
from evolve.storage import folders, reading, suites
from evolve.storage.store import Store
from tests.endpoint import Endpoint

from ..helpers import cli, footprint, scripted
from .workers import TASK_YML, write_task

REPLY = "Add it to itself.\n```python\nN = {}\ndef custom_kernel(data):\n    return data + data\n```\n"


def evaluations(runs: Path) -> set[tuple[str, int, str]]:
    found = set()
    for folder in folders.runs(runs):
        with contextlib.closing(Store(folder)) as store:
            found |= {(folder.name, each.number, each.result_json) for each in reading.evaluations(store)}
    return found


def until(is_time: Callable[[float], bool], arguments: list[str], log: Path) -> tuple[float, int]:
    """Run the command until it ends, or it is time to kill it. Return its seconds and its status."""
    started, command = time.monotonic(), [sys.executable, "-m", "evolve", *arguments]
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        while process.poll() is None and not is_time(time.monotonic() - started):
            time.sleep(0.005)
        process.kill()
    return time.monotonic() - started, process.returncode


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--tasks", type=cli.count, default=20)
    parser.add_argument("--budget", type=cli.count, default=360, metavar="SECONDS")
    parser.add_argument("--kills", type=cli.count, default=4)
    options, chance, numbers = parser.parse_args(), random.Random(0), itertools.count()
    footprint.adopt_orphans()
    table = cli.Tables("CPU", options.json)
    table.table(
        f"{options.tasks} tasks under a budget of {options.budget} s",
        *("Command", "Seconds", "Exit status", "Runs", "With a result", "Evaluations", "Lost"),
    )
    with scripted.scratch() as folder, Endpoint(lambda _: REPLY.format(next(numbers))) as model:
        for number in range(1, options.tasks + 1):
            task = write_task(folder / "tasks" / f"double{number:02}")
            (task / "task.yml").write_text(TASK_YML.replace("1024", str(number << 12)))
        runs, log, total, before = folder / "runs", folder / "log", 0.0, set()
        given = {"task": folder / "tasks", "gpu": "cpu", "budget": options.budget, "base-url": model.url}
        first = ["run", *(f"--{name}={value}" for name, value in given.items()), "--no-compile"]
        first += ["--max-tokens-total=1000000000", "--concurrency=2"]
        moments = [chance.uniform(0.3, 1) * options.budget / options.kills for _ in range(options.kills - 1)]
        deaths = [
            lambda _: len(list(runs.glob("double*"))) >= options.tasks / 2,
            *(moment.__lt__ for moment in moments),
            float(2 * options.budget).__lt__,
        ]
        for is_time, command in zip(deaths, itertools.cycle([first, ["resume"]])):
            seconds, status = until(is_time, [*command, f"--runs-dir={runs}"], log)
            total, now, rows = total + seconds, evaluations(runs), listing.of_folder(runs)
            made, results = (sum(bool(row[field]) for row in rows) for field in ("path", "time_us"))
            table.row(command[0], seconds, status, made, results, len(now), len(before - now))
            if status > 0 or before - now:
                raise UsageError(f"The suite failed:\n{log.read_text()[-2000:]}")
            before = now
        (record,) = suites.suites(runs).values()
        time.sleep(2)
        table.note(
            f"The commands took {total:.1f} s, which is {'within' if total <= options.budget else 'OVER'} "
            f"the budget. {sum(member.turns for member in record.members)} turns were finished, and "
            f"{len(footprint.descendants())} processes are left."
        )


if __name__ == "__main__":
    cli.run(main)
