"""What does an evaluation cost?

run: a real `evolve run`, sandbox on and compile cache empty, over distinct settings of the seeds' knobs, half
of them Triton and half NVRTC. Start-up lasts until the first candidate has its verdict. Confirmations are
listed apart, but take turns with the screenings, so their cost is in the other figures too. With a
reference-kernels checkout, one plain run of the official harness on the first candidate stands beside it.

overhead (the CPU only): each candidate's wall time through the judge, less the time of the same import and
the same calls made in this process, on inputs that are ready.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job, UsageError

from ..helpers import cli, programs
from ..helpers.commands import Evolve, Finished
from ..helpers.harness import Harness

OVERHEAD_CANDIDATES = 10


def candidates(card: device.Card, number: int) -> list[str]:
    """The languages take turns, and within each the seeds do."""
    chance, languages = random.Random(0), dict[str, list[list[str]]]()
    for path in programs.seed_files(card):
        grid = programs.grid(programs.seed(path.stem))
        languages.setdefault(path.stem.split("_")[0], []).append(chance.sample(grid, len(grid)))
    found = _in_turn([_in_turn(grids) for grids in languages.values()])
    if number > len(found):
        raise UsageError(f"The seeds have {len(found)} settings. Ask for fewer --candidates.")
    return found[:number]


def _in_turn(lists: list[list[str]]) -> list[str]:
    return [each for group in itertools.zip_longest(*lists) for each in group if each]


def report(table: cli.Tables, run: Finished) -> None:
    ends = sorted(each["finished"] for each in run.shown["candidates"] if each["finished"] is not None)
    confirmations = [each["seconds"] for each in run.shown["confirmations"]]
    table.table(f"A run: {run.statuses}", "Part", "Count", "Seconds", "Seconds each")

    def row(part: str, count: int, seconds: float, **details: object) -> None:
        table.row(part, count, float(seconds), seconds / count if count else None, **details)

    row("The whole command", len(ends), run.seconds, shown=run.shown)
    if ends:
        row("From the first verdict to the last", len(ends) - 1, ends[-1] - ends[0])
        row("Start-up, and the end after the last verdict", 1, run.seconds - (ends[-1] - ends[0]))
    row("Confirmations, within the above", len(confirmations), sum(confirmations))


def overhead(table: cli.Tables, sources: list[str]) -> None:
    import torch

    from evolve.evaluator.tasks.vectorsum import VectorSum

    from ..helpers.stopwatch import load

    task, added = VectorSum(torch.device("cpu")), []
    *tests, ranked = (task.generate(case, seed=0) for case in (*task.tests(), task.benchmarks()[-1]))
    table.table("What the sandbox and the judge add", "Candidate", "Calls", "Judged s", "Own s", "Added s")
    with (
        contextlib.closing(Evaluator("vectorsum", device.CPU)) as judge,
        tempfile.TemporaryDirectory() as folder,
    ):
        for number, source in enumerate(sources, 1):
            started = time.monotonic()
            result = judge.evaluate(Job(source))
            judged = time.monotonic() - started
            if result.status != "ok":
                table.row(f"{number} is {result.status}: {result.reason}", None, judged, None, None)
                continue
            started = time.monotonic()
            kernel = load(source, Path(folder))
            for data in tests + [ranked] * (result.checks - len(tests)):
                kernel(data)
            own = time.monotonic() - started
            added.append(judged - own)
            table.row(number, result.checks, judged, own, added[-1])
    if added:
        table.note(f"They add {median(added):.2f} s at the median, and {max(added):.2f} s at most.")


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("part", nargs="?", choices=("run", "overhead"), help="default: all that apply")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--candidates", type=cli.count, default=100)
    parser.add_argument("--seconds", type=float, default=600, help="stop the run, and report")
    parser.add_argument("--reference-kernels", type=Path, metavar="PATH", help="a checkout")
    given = parser.parse_args()
    card = device.find(given.gpu)
    if given.part == "overhead" and card != device.CPU:
        raise UsageError("The overhead is measured on the CPU. Add --gpu cpu.")
    table, sources = cli.Tables(card.name, given.json), candidates(card, given.candidates)
    if given.part != "overhead":
        with contextlib.ExitStack() as stack:
            official = given.reference_kernels and stack.enter_context(Harness(given.reference_kernels, card))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            report(table, Evolve(given.gpu, folder).run(sources, given.seconds))
            if official:
                outcome, seconds = official.plain(sources[0])
                failure = f" (failed: {outcome.failure})" if outcome.failure else ""
                table.row(f"The official harness, leaderboard mode{failure}", 1, seconds, seconds)
    if given.part != "run" and card == device.CPU:
        overhead(table, sources[:OVERHEAD_CANDIDATES])


if __name__ == "__main__":
    cli.run(main)
