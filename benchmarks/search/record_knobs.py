"""Records the time of every setting of the seeds' knobs, so that a tuner can be tested with no GPU.

A seed's settings are divided at random among worker processes, which compile in parallel and then time one at
a time. A sample follows the leaderboard: an L2 flush with no synchronize, then events around the call. One
input serves throughout, and every sum is checked. A time is the mean of 16 to 64 samples, less a stray one,
taken until its standard error is under 0.2%. A setting that fails is null. The times are in the order of
`itertools.product` over the knobs. Small grids go first, and the file is written after each.
"""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from evolve.evaluator import device
from evolve.evaluator.judge import stats
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.programs import program

from ..helpers import cli, programs

if TYPE_CHECKING:
    from ..helpers.stopwatch import Kernel, Stopwatch

FEWEST, MOST, PRECISION = 16, 64, 0.002
STUCK_SECONDS = 8
Outcome = stats.Estimate | str  # A time, or why there is none.


class Worker:
    """A process that keeps what it has compiled. Only the worker imports torch."""

    def __init__(self, kind: str, folder: Path) -> None:
        self._place = kind, folder
        self._pool = multiprocessing.get_context("forkserver").Pool(1)

    def compile(self, sources: Sequence[str]) -> Any:
        return self._pool.starmap_async(_prepare, [(source, *self._place) for source in sources])

    def time(self, source: str) -> Outcome:
        try:
            outcome: Outcome = self._pool.apply_async(_time, (source, *self._place)).get(STUCK_SECONDS)
        except (multiprocessing.TimeoutError, RuntimeError) as error:
            self.close()
            self._pool = multiprocessing.get_context("forkserver").Pool(1)
            return str(error) or "it hung, or ended its process"
        return outcome

    def close(self) -> None:
        self._pool.terminate()


@functools.cache
def _stopwatch(kind: str) -> Stopwatch:
    from ..helpers.stopwatch import Stopwatch

    return Stopwatch(kind)


@functools.cache
def _kernel(source: str, kind: str, folder: Path) -> Kernel:
    from ..helpers.stopwatch import load

    _stopwatch(kind)
    kernel = load(source, folder)
    if "triton" in source and kind == "cuda":  # Its first launch builds the launcher.
        _stopwatch(kind).sample(kernel)
    return kernel


def _prepare(source: str, kind: str, folder: Path) -> None:
    with contextlib.suppress(Exception):  # It fails again, and is recorded, when it is timed.
        _kernel(source, kind, folder)


def _time(source: str, kind: str, folder: Path) -> Outcome:
    import torch

    try:
        sample = functools.partial(_stopwatch(kind).sample, _kernel(source, kind, folder))
        times = [sample() for _ in range(2 + FEWEST)][2:]
        while (so_far := stats.estimate(times, stats.GPU)).standard_error > PRECISION * so_far.mean:
            if len(times) >= MOST:
                break
            times += [sample() for _ in range(8)]
    except Exception as error:  # noqa: BLE001 - whatever a setting raises, it has no time
        if kind == "cuda":
            torch.cuda.synchronize()  # Raises if the context is lost, and the worker is then replaced.
        return f"{type(error).__name__}: {error}"
    return so_far


def record(sources: Sequence[str], workers: Sequence[Worker], deadline: float) -> list[Outcome] | None:
    """None if the time runs out. The deal is random, so that a lucky process favours no part of the grid."""
    order = random.Random(0).sample(range(len(sources)), len(sources))
    hands = [(worker, order[i :: len(workers)]) for i, worker in enumerate(workers)]
    for compiling in [worker.compile([sources[i] for i in hand]) for worker, hand in hands]:
        compiling.wait(max(0, deadline - time.monotonic()))
    outcomes = {}
    for worker, hand in hands:
        for index in hand:
            if time.monotonic() > deadline:
                return None
            outcomes[index] = worker.time(sources[index])
    return [outcomes[index] for index in range(len(sources))]


def entry(source: str, outcomes: Sequence[Outcome]) -> dict[str, object]:
    return {
        "structure": program.structure(source),
        "knobs": {name: knob.choices for name, knob in program.knobs(source).items()},
        "default": program.settings(source),
        "times_us": [None if isinstance(each, str) else round(each.mean, 2) for each in outcomes],
    }


def summary(source: str, outcomes: Sequence[Outcome]) -> list[object]:
    pairs = zip(programs.grid(source), outcomes, strict=True)
    timed = {text: each for text, each in pairs if not isinstance(each, str)}
    reasons = [each for each in outcomes if isinstance(each, str)]
    failed = f"{len(reasons)}: {reasons[0][:150]}" if reasons else 0
    if not timed:
        return [failed, None, None, None]
    best = min(timed, key=lambda text: timed[text].mean)
    error = median(100 * each.standard_error / each.mean for each in timed.values())
    return [failed, timed[best].mean, program.settings(best), error]


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name in ("torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="programs with knobs (default: the GPU's seeds)")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--seconds", type=float, default=90, help="a grid unfinished by then is left out")
    parser.add_argument("--workers", type=cli.count, default=min(14, len(os.sched_getaffinity(0))))
    options = parser.parse_args()
    card = device.find(options.gpu)
    seeds = {path.stem: program.read(path, "seed") for path in options.files or programs.seed_files(card)}
    recorded: dict[str, object] = {}
    document = {"card": card.name, "versions": versions(), "method": __doc__, "seeds": recorded}
    table = cli.Tables(card.name, None)
    table.table("Knob grids", "Seed", "Settings", "Failed", "Best µs", "At", "Median error %", "Seconds")
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if card == device.CPU else card.uuid
    multiprocessing.set_forkserver_preload(["benchmarks.helpers.stopwatch", "triton", "cuda.bindings.nvrtc"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        kind = "cpu" if card == device.CPU else "cuda"
        if card != device.CPU:  # Any judge on this GPU waits until the recording is done.
            stack.enter_context(stack.enter_context(contextlib.closing(GpuLock(card.uuid))).exclusive())
        started = time.monotonic()
        deadline = started + options.seconds
        workers = [
            stack.enter_context(contextlib.closing(Worker(kind, Path(folder))))
            for _ in range(options.workers)
        ]
        for name, source in sorted(seeds.items(), key=lambda item: len(programs.grid(item[1]))):
            if (outcomes := record(programs.grid(source), workers, deadline)) is None:
                table.note(f"Out of time. Left out: {', '.join(sorted(seeds.keys() - recorded.keys()))}.")
                break
            recorded[name] = entry(source, outcomes)
            if options.json:
                cli.write(options.json, json.dumps(document, separators=(",", ":")))
            table.row(name, len(outcomes), *summary(source, outcomes), time.monotonic() - started)
            started = time.monotonic()


if __name__ == "__main__":
    cli.run(main)
