"""Is noise ever promoted, and is a small true gain promoted?

copies: a real run over copies of one kernel that differ only in an unused constant. None should be promoted
over the first.

gain: a fast kernel, and a twin that waits on the device before it writes its sum. The wait is set so that the
twin is 1% slower, and the gap is then measured again, on interleaved samples in one process, apart from the
judge. Each trial follows a run's rule with the twin as the leader: the fast kernel is screened against the
leader's score, confirmed against the leader if it scored lower by the judge's margin, and promoted on the
verdict "faster".
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evolve.evaluator import device
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge import stats
from evolve.evaluator.protocol import Job

from ..helpers import cli, programs
from ..helpers.commands import Evolve

COLLECTED = "float total = collect((uint4*)slots, posted);"
AT_ONCE = 4  # Trials. As in a run, they compile in parallel, and are timed one at a time.


def copies(table: cli.Tables, card: device.Card, gpu: str, number: int, seconds: float) -> None:
    seeds = [f"{programs.fast_seed(card)}\nUNUSED = {n}\n" for n in range(number)]
    with tempfile.TemporaryDirectory() as folder:
        run = Evolve(gpu, Path(folder)).run(seeds, seconds)
    times = [candidate["time_us"] for candidate in run.shown["candidates"] if candidate["time_us"]]
    challenges = [each for each in run.shown["confirmations"] if each["rival"]]
    title = f"{number} copies of one kernel"
    table.table(title, "Candidates", "Timed", "µs", "Confirmed against the leader", "Promoted", "Seconds")
    spread = f"{min(times):.2f} to {max(times):.2f}" if times else None
    promoted = sum(bool(each["promoted"]) for each in challenges)
    cells = run.statuses, len(times), spread, len(challenges), promoted, run.seconds
    table.row(*cells, times_us=times, confirmations=run.shown["confirmations"])


def twin(card: device.Card, wait: int) -> str:
    """The fast kernel with a wait: cycles on a GPU, and nanoseconds on a CPU."""
    if card == device.CPU:
        return programs.with_host_wait(programs.fast_seed(card), wait)
    spin = f"for (const long long since = clock64(); clock64() - since < {wait};) {{}}"
    return programs.replaced(programs.fast_seed(card), COLLECTED, f"{COLLECTED}\n        {spin}")


def calibrate(table: cli.Tables, card: device.Card, wanted: float, samples: int) -> str:
    from ..helpers.stopwatch import Stopwatch, load

    watch, policy = (Stopwatch("cpu"), stats.CPU) if card == device.CPU else (Stopwatch("cuda"), stats.GPU)
    table.table("The true gap, in one process", "Step", "Wait", "Fast µs", "Twin µs", "Gain %", "± (95%)")
    with tempfile.TemporaryDirectory() as folder:
        fast = load(programs.fast_seed(card), Path(folder))
        wait = round(1000 * wanted * min(watch.sample(fast) for _ in range(20)))
        for step in ("set", "set", "set", "measure"):
            kernels = fast, load(source := twin(card, wait), Path(folder))
            times: tuple[list[float], list[float]] = [], []
            for _ in range(samples):
                for side in random.sample((0, 1), 2):
                    times[side].append(watch.sample(kernels[side]))
            ours, theirs = (stats.estimate(side[1:], policy) for side in times)
            gain, error = 1 - ours.mean / theirs.mean, math.hypot(ours.error, theirs.error) / theirs.mean
            table.row(step, wait, ours.mean, theirs.mean, 100 * gain, 100 * error)
            wait = round(wait * wanted / max(gain, wanted / 3))
    return source


def trial(judge: Evaluator, challenger: str, leader: str, _: int) -> tuple[object, ...]:
    standing = judge.evaluate(Job(leader))
    screened = judge.evaluate(Job(challenger, bar=standing.score))
    times = standing.time_us, screened.time_us
    margin = (stats.CPU if judge.machine.gpu == "cpu" else stats.GPU).margin
    if not (standing.score and screened.score and screened.score < standing.score * (1 - margin)):
        return *times, None, standing.reason or screened.reason or "lost the screening", False
    confirmed = judge.evaluate(Job(challenger, "confirm", rival=leader))
    if confirmed.status != "ok" or not (compared := confirmed.comparison):
        return *times, None, f"{confirmed.status}: {confirmed.reason}", False
    gain = f"{100 * compared.gain:.2f} ± {100 * compared.error:.2f}"
    return *times, gain, compared.verdict, compared.verdict == "faster"


def gain(table: cli.Tables, card: device.Card, percent: float, trials: int, samples: int) -> None:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(AT_ONCE))
        pool.submit(__import__, "torch")  # While the judge imports its own.
        judge = stack.enter_context(contextlib.closing(Evaluator("vectorsum", card)))
        leader = calibrate(table, card, percent / 100, samples)
        columns = "Trial", "Leader µs", "Challenger µs", "Confirmed gain %", "Verdict", "Promoted"
        table.table(f"A true gain of {percent:g}%", *columns)
        attempt, promoted = functools.partial(trial, judge, programs.fast_seed(card), leader), 0
        for number, cells in enumerate(pool.map(attempt, range(trials)), 1):
            table.row(number, *cells)
            promoted += cells[-1] is True
        table.note(f"Promoted in {promoted} of {trials} trials.")


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("part", nargs="?", choices=("copies", "gain"), help="default: both")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--copies", type=cli.count, default=200)
    parser.add_argument("--seconds", type=float, default=600, help="stop the run of copies, and report")
    parser.add_argument("--percent", type=cli.count, default=1, help="the true gain")
    parser.add_argument("--trials", type=cli.count, default=10)
    parser.add_argument("--samples", type=cli.count, default=1500, help="for each measurement of the gap")
    given = parser.parse_args()
    card = device.find(given.gpu)
    table = cli.Tables(card.name, given.json)
    if given.part != "gain":
        copies(table, card, given.gpu, given.copies, given.seconds)
    if given.part != "copies":
        gain(table, card, given.percent, given.trials, given.samples + 1)


if __name__ == "__main__":
    cli.run(main)
