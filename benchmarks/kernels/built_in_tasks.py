"""The pmpp_v2 problems under the official harness: torch, the best library, the best seed and the export.

RUNS is a folder of runs. The latest for each task gives the seed that it timed fastest, and the export, which
also runs in test mode. Programs that are the same are timed as one. `harness.py` gives the method. The runs
go in rounds, each with one run of every program, and a round that would pass `--seconds` is left out.

Sort's generator takes a third of a second, and leaderboard mode calls it for each of up to 100 samples. So
sort's programs are compared in benchmark mode, which times in the same way on one input, and its export has
one run in leaderboard mode beside that. conv2d's samples are long and steady, so it has one round.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from evolve.evaluator import device, formats, tasks
from evolve.evaluator.judge import calibration
from evolve.evaluator.protocol import UsageError
from evolve.export import export
from evolve.programs import program
from evolve.search.archive import Archive
from evolve.storage import reading, store

from ..helpers import cli, harness, programs
from ..helpers.harness import Entry
from ..helpers.harness_runs import Outcome, Score

KERNELS = Path(__file__).with_name("programs")
CUB = {"vectorsum": "cub_sum", "histogram": "cub_histogram", "prefixsum": "cub_prefixsum", "sort": "cub_sort"}
PEERS = {"vectoradd": "vectoradd_68915"}
ONE_INPUT, ONE_ROUND = {"sort"}, {"conv2d"}
COLUMNS = "torch", "Best library", "Best seed", "Export"


@dataclass(frozen=True)
class Row:
    task: str
    column: str
    label: str
    entry: Entry
    once: bool = False


def latest_runs(folder: Path) -> dict[str, Archive]:
    archives = [Archive(store.Store(path.parent)) for path in folder.glob(f"*/{store.FILE}")]
    if not archives:
        raise UsageError(f"{folder} holds no runs. Give the folder that `evolve run --runs-dir` filled.")
    return {each.problem.name: each for each in sorted(archives, key=lambda each: each.store.get("made"))}


def from_run(archive: Archive) -> list[tuple[str, str, str]]:
    """The export and the best seed: a column, a label and a source for each."""
    if not (leader := archive.leader()):
        return []
    with tempfile.TemporaryDirectory() as folder:
        export(archive, leader, path := Path(folder) / "submission.py")
        found = [("Export", f"from {archive.lineage(leader)[0].note}", program.read(path, "export"))]
    if seed := reading.best_seed(archive.store):
        found.append(("Best seed", seed.note, archive.source(seed)))
    return [(column, label + ", calls CUB" * ("<cub/" in text), text) for column, label, text in found]


def rows(task: str, baseline: str, archive: Archive | None, peers: Path | None) -> list[Row]:
    found, files = [("torch", "", baseline)], []
    files += [("Best library", "CUB", KERNELS / f"{CUB[task]}.py")] if task in CUB else []
    files += [("Best library", PEERS[task], peers / f"{PEERS[task]}.py")] if peers and task in PEERS else []
    files += [("Floor", "a plain copy, unchecked", KERNELS / "plain_copy.py")] * (task == "prefixsum")
    found += [(column, label, program.read(path, "kernel")) for column, label, path in files]
    found = (from_run(archive) if archive else []) + found  # Of programs that are the same, the first runs.
    usual = Entry("", f"pmpp_v2/{task}_py", "benchmark" if task in ONE_INPUT else "leaderboard")
    made, texts = [], dict[str, str]()
    for column, label, source in found:
        entry = replace(usual, source=texts.setdefault(program.fingerprint(source), source))
        made.append(Row(task, column, label, replace(entry, checked=column != "Floor"), task in ONE_ROUND))
        if column == "Export":
            made.append(Row(task, "Test mode", "", replace(entry, mode="test"), once=True))
        if column == "Export" and task in ONE_INPUT:
            made.append(Row(task, "Ranked", "", replace(entry, mode="leaderboard"), once=True))
    return made


def run_rounds(
    table: cli.Tables,
    official: harness.Harness,
    everything: Sequence[Row],
    outcomes: dict[Entry, list[Outcome]],
    rounds: int,
    deadline: float,
) -> None:
    table.table("Each run", "Task", "Program", "Mode", "µs", "Standard error", "Samples", "Check")
    expected = 0.0
    for number in range(rounds):
        if (started := time.monotonic()) + expected > deadline and number:
            table.note(f"--seconds left time for {number} of {rounds} rounds.")
            return
        due: dict[Entry, list[Row]] = {}
        for row in everything:
            if not number or not (row.once or outcomes[row.entry][-1].failure):
                due.setdefault(row.entry, []).append(row)
        last, spared = started, 0.0
        for (entry, same), outcome in zip(due.items(), official.outcomes(list(due)), strict=True):
            outcomes[entry].append(outcome)
            name = " = ".join(row.label if row.column == "Floor" else row.column for row in same)
            cells = entry.mode, outcome.mean, outcome.err, outcome.runs, outcome.failure or "passes"
            table.row(same[0].task, name, *cells, **asdict(outcome))
            spared += (time.monotonic() - last) * (same[0].once and last > started)
            last = time.monotonic()
        expected = last - started - spared


def figure(row: Row, score: Score) -> str:
    label = f"; {row.label}" * bool(row.label)
    if not score.us or any(run.failure for run in score.ranked):
        return (score.check if score.ranked else "not run") + label
    low, high = score.interval
    return f"{cli.cell(score.us)} ({cli.cell(low)} to {cli.cell(high)}){label}"


def line(own: Sequence[Row], outcomes: dict[Entry, list[Outcome]], floor_us: float | None) -> list[object]:
    scores = {row.column: Score(outcomes[row.entry]) for row in own}
    cells = {row.column: figure(row, scores[row.column]) for row in own}
    times = {column: score.us for column, score in scores.items()}
    ours = times.get("Export")
    others = times["torch"], times.get("Best library"), times.get("Floor") or floor_us
    ratios = [other / ours if other and ours else None for other in others]
    floor = "; ".join(filter(None, [cli.cell(floor_us), cells.get("Floor")]))
    tested = scores.get("Test mode")
    checks = [f"test mode {tested.check}" if tested and tested.ranked else "no export was tested"]
    checks += [f"leaderboard mode: {cells['Ranked']}"] if "Ranked" in cells else []
    task = own[0].task + " (benchmark mode)" * (own[0].task in ONE_INPUT)
    return [task, *map(cells.get, COLUMNS), floor, *ratios, "; ".join(checks)]


def main() -> None:
    started, parser = time.monotonic(), harness.options(__doc__)
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--tasks", nargs="+", default=tasks.names(), metavar="TASK")
    parser.add_argument("--peers", type=Path, metavar="PATH", help="holds vectoradd_68915.py")
    parser.add_argument("--seconds", type=cli.count, default=160, help="the first round runs regardless")
    given = parser.parse_args()
    card, runs = programs.use_only_gpu(given.gpu), latest_runs(given.runs)
    table, own, floors = cli.Tables(card.name, given.json), {}, {}
    for name in map(tasks.resolve, given.tasks):
        task = formats.load(formats.find(name), torch.device("cpu" if card == device.CPU else "cuda"))
        floors[name] = calibration.calibrate(card, task).floor_us
        try:
            own[name] = rows(name, task.baseline, runs.get(name), given.peers)
        except UsageError as error:
            print(f"{name} is left out: {error}", flush=True)
    torch.cuda.empty_cache()
    outcomes: dict[Entry, list[Outcome]] = defaultdict(list)
    everything = sorted(
        (row for each in own.values() for row in each), key=lambda row: row.column == "Ranked"
    )
    with (
        harness.Harness(given.reference_kernels, card, given.cache) as official,
        contextlib.suppress(KeyboardInterrupt),  # What there is still makes a table.
    ):
        run_rounds(table, official, everything, outcomes, given.repeats, started + given.seconds)
    ratios = "torch / export", "Library / export", "Floor / export"
    table.table("pmpp_v2 under the official harness, µs", "Task", *COLUMNS, "Floor", *ratios, "The export")
    for name, each in own.items():
        table.row(*line(each, outcomes, floors[name]))
    table.note(
        "A figure is the median of its runs' means. Its interval runs from the lowest to the highest, each "
        "widened by two standard errors. The floor is an empty launch, and the bytes at this GPU's read "
        f"rate; where there is a plain copy, the ratio is to that. {harness.METHOD}"
    )


if __name__ == "__main__":
    cli.run(main)
