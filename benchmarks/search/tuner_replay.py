"""The tuner against random search, on H100 times that `record_knobs` recorded. Needs no GPU.

The real tuner works on a real archive, whose judge is a look-up. Each search starts from the seeds'
defaults, and counts evaluations until it has a setting within 1% of the best on record. Random search draws
settings without repeats. Among several seeds it does so in two ways, and the better one counts: evenly over
all settings, or first a seed and then one of its settings. Results come back `--in-flight` proposals late.

One search tells little, so "±" gives the 95% interval of the tuner's mean.
"""

from __future__ import annotations

import itertools
import json
import random
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, pstdev

from evolve.evaluator.judge.stats import Estimate
from evolve.evaluator.protocol import Brief, Json, Machine, Result
from evolve.programs import program
from evolve.programs.knobs import Value
from evolve.proposers.tuner.proposer import Tuner
from evolve.search.archive import Archive
from evolve.settings import Settings
from evolve.storage.store import Store

from ..helpers import cli

RECORDING = Path(__file__).with_name("h100_knobs.json")
WITHIN = 1.01
RANDOM_SEARCHES = 2000  # They cost nothing, and their count varies far more than the tuner's.


@dataclass(frozen=True)
class Grid:
    source: str  # The seed's knobs and language, with no kernel.
    times: dict[tuple[Value, ...], float | None]

    @classmethod
    def read(cls, name: str, entry: Json) -> Grid:
        lines = [f"SEED = {name!r}", f"LANGUAGE = {'__global__' if 'cuda' in name else '@triton.jit'!r}"]
        for knob, choices in entry["knobs"].items():
            lines.append(f"{knob} = {entry['default'][knob]!r}  # knob: {', '.join(map(repr, choices))}")
        settings = itertools.product(*entry["knobs"].values())
        return cls("\n".join(lines) + "\n", dict(zip(settings, entry["times_us"], strict=True)))


def tuned(grids: list[Grid], seed: int, in_flight: int) -> Iterator[float | None]:
    by_structure = {program.structure(grid.source): grid for grid in grids}
    with tempfile.TemporaryDirectory() as folder:
        archive = Archive(Store.create(Path(folder)))
        archive.store.execute("PRAGMA synchronous = OFF")
        archive.move_to(Machine("replay", "", "", {}, baseline_us=85), Brief("", "", "", "", None))
        tuner = Tuner(archive, Settings(random_seed=seed))
        waiting = deque(archive.add(grid.source, "seed", "") for grid in grids)
        while waiting:
            candidate = waiting.popleft()
            time_us = by_structure[str(candidate.structure)].times[tuple(candidate.knobs.values())]
            archive.record(candidate, "screen", Result("ok" if time_us else "wrong", time_us=time_us))
            yield time_us
            if all(other.origin != "seed" for other in waiting):
                while len(archive.queue()) < in_flight and tuner.propose():
                    pass
                waiting = deque(archive.queue())


def at_random(grids: list[Grid], seed: int, by_seed: bool) -> Iterator[float | None]:
    chance, piles = random.Random(seed), []
    for grid in grids:
        left = dict(grid.times)
        yield left.pop(tuple(program.settings(grid.source).values()))
        piles.append(list(left.values()))
    while piles := [pile for pile in piles if pile]:
        (pile,) = chance.choices(piles, None if by_seed else [len(pile) for pile in piles])
        yield pile.pop(chance.randrange(len(pile)))


def evaluations(times: Iterator[float | None], bar: float) -> int:
    return next(count for count, time_us in enumerate(times, 1) if time_us and time_us <= bar)


def compare(grids: list[Grid], searches: int, in_flight: int) -> tuple[float, ...]:
    times = [time_us for grid in grids for time_us in grid.times.values()]
    bar = WITHIN * min(filter(None, times))
    counts = [evaluations(tuned(grids, seed, in_flight), bar) for seed in range(searches)]
    ours = Estimate(fmean(counts), pstdev(counts) / searches**0.5)
    theirs = min(
        fmean(evaluations(at_random(grids, seed, by_seed), bar) for seed in range(RANDOM_SEARCHES))
        for by_seed in {False, len(grids) > 1}
    )
    good = sum(time_us <= bar for time_us in filter(None, times))
    return len(times), good, ours.mean, ours.error, theirs, ours.mean / theirs


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--searches", type=cli.count, default=200, help="random seeds for the tuner")
    parser.add_argument("--in-flight", type=cli.count, default=10, help="as a run on a GPU has")
    options = parser.parse_args()
    recording = json.loads(RECORDING.read_text())
    grids = {name: Grid.read(name, entry) for name, entry in recording["seeds"].items()}
    table = cli.Tables(f"recorded on the {recording['card']}", options.json)
    columns = "Seeds", "In flight", "Settings", "Within 1%", "Tuner", "±", "Random", "Ratio"
    table.table("Mean evaluations to come within 1% of the best", *columns)
    for in_flight in dict.fromkeys((options.in_flight, 1)):
        table.row("all together", in_flight, *compare(list(grids.values()), options.searches, in_flight))
    for name, grid in grids.items():
        table.row(name, 1, *compare([grid], options.searches, 1))


if __name__ == "__main__":
    cli.run(main)
