"""Judges evolve's exports for 18 problems of KernelBench-Verified, drawn before any result was known.

`draw` prints the problems: six from each of levels 1 to 3. Make a run of each with `--precision tf32`.
`judge RUNS` exports the latest run of each problem, and checks it with that project's harness, on one draw of
the problem's inputs and on its hidden inputs. The harness also times it, and eager PyTorch and
`torch.compile`, all with TF32. A problem with no run, no export or a wrong export counts as eager.
Problems compile in parallel, and take turns on the GPU. A row is printed as soon as its problem is done.
"""

import contextlib
import multiprocessing
import random
import runpy
import tempfile
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

from evolve import Run
from evolve.evaluator import device
from evolve.evaluator.protocol import UsageError
from evolve.search.archive import Archive
from evolve.storage import folders
from evolve.storage.store import Store

from ..accuracy.kernelbench_verified import problems
from ..helpers import cli
from ..helpers.verified_harness import Measurement, measure

SEED, LEVELS, PER_LEVEL = 14, (1, 2, 3), 6
LARGE = 2 << 30  # Bytes of input. The harness holds five or six times as much in the host's memory.


@dataclass(frozen=True)
class Entry:
    export: Path | None = None
    replies: int | None = None
    remark: str = "There is no run."


def draw(checkout: Path) -> list[str]:
    chance = random.Random(SEED)
    return [name for level in LEVELS for name in chance.sample(list(problems(checkout, level)), PER_LEVEL)]


def export_all(paths: Mapping[str, Path], runs: Path, folder: Path) -> dict[str, Entry]:
    """A run belongs to the problem whose text it has, whatever its name."""
    names, latest = {path.read_text().strip(): name for name, path in paths.items()}, {}
    for run in folders.runs(runs):
        with contextlib.suppress(UsageError), contextlib.closing(Store(run)) as store:
            if name := names.get(Archive(store).problem.files.get("reference.py", "").strip()):
                latest[name] = run
    return {
        name: _export(Run(latest[name]), folder / f"export_{name.replace('/', '_')}.py")
        if name in latest
        else Entry()
        for name in paths
    }


def _export(run: Run, path: Path) -> Entry:
    replies = sum(candidate.ticket is not None for candidate in run.candidates)
    try:
        candidate = run.export(path, form="kernelbench").candidate
    except UsageError as error:
        return Entry(None, replies, str(error))
    return Entry(path, replies, f"{candidate.caption:.80}")


def is_large(problem: Path) -> bool:
    import torch

    try:
        with torch.device("meta"):
            inputs = runpy.run_path(str(problem))["get_inputs"]()
    except (RuntimeError, NotImplementedError):  # It needs real values, so its size is not known.
        return True
    return sum(each.nbytes for each in inputs if torch.is_tensor(each)) > LARGE


def speedups(found: Measurement) -> tuple[float, float | None]:
    """Over eager, and over `torch.compile`. Eager stands in for an export or a compilation that failed."""
    if not found.eager_us:
        return 1.0, None
    time_us = found.export_us or found.eager_us
    return found.eager_us / time_us, (found.compiled_us or found.eager_us) / time_us


def summary(measurements: Iterable[Measurement]) -> str:
    found = list(measurements)
    over_eager, over_compiled = zip(*map(speedups, found), strict=True)
    right, timed = sum(bool(each.export_us) for each in found), list(filter(None, over_compiled))
    text = f"{right} of {len(found)} exports are right. "
    text += f"The geometric mean is {geometric_mean(over_eager):.3f}x over eager"
    if timed:
        text += f", and {geometric_mean(timed):.3f}x over torch.compile"
    if missing := len(found) - len(timed):
        text += f". The harness could not time {missing}, which no mean over torch.compile includes"
    return text + "."


class Judge:
    def __init__(self, checkout: Path, gpu: device.Card, parallel: int, large: int, seconds: int) -> None:
        self._checkout, self._gpu, self._seconds = checkout, gpu, seconds
        self._all, self._large = threading.Semaphore(parallel), threading.Semaphore(large)

    def judge(self, name: str, problem: Path, export: Path | None, large: bool) -> Measurement:
        with self._large if large else contextlib.nullcontext(), self._all:
            found = self._in_own_process(name, problem, export)
            if (
                export and not found.eager_us
            ):  # The export may have ended the process, and lost the baselines.
                return replace(self._in_own_process(name, problem, None), remark=found.remark)
            return found

    def _in_own_process(self, name: str, problem: Path, export: Path | None) -> Measurement:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(measure, self._checkout, name, problem, export, self._gpu, self._seconds)
            error = job.exception()
            return Measurement(remark=f"Its process failed: {error!r:.300}") if error else job.result()


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("step", choices=("draw", "judge"))
    parser.add_argument(
        "runs", nargs="?", type=Path, default=Path("runs"), help="the folder of runs to judge"
    )
    parser.add_argument("--kernelbench-verified", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as 2/62, in place of the drawn ones")
    parser.add_argument(
        "--parallel", type=cli.count, default=8, help="how many problems are under way at once"
    )
    parser.add_argument(
        "--large", type=cli.count, default=2, help="how many of them have over 2 GiB of input"
    )
    parser.add_argument(
        "--timeout", type=cli.count, default=900, help="seconds for a problem, with its waits"
    )
    options = parser.parse_intermixed_args()
    checkout = options.kernelbench_verified.absolute()
    known = {name: path for level in LEVELS for name, path in problems(checkout, level).items()}
    if unknown := set(options.only or ()) - known.keys():
        raise UsageError(f"There is no problem {min(unknown)}. Name one of levels 1 to 3, such as 2/62.")
    paths = {name: known[name] for name in options.only or draw(checkout)}
    if options.step == "draw":
        print("\n".join(f"{name}\t{path}" for name, path in paths.items()))
        return
    if not folders.runs(options.runs):
        raise UsageError(f"There is no run in {options.runs}. Give the folder that holds the runs.")
    if (gpu := device.find("auto")) == device.CPU:
        raise UsageError("The harness times with CUDA events. Run this on a machine with a GPU.")

    judge = Judge(checkout, gpu, options.parallel, options.large, options.timeout)
    tables, columns = cli.Tables(gpu.name, options.json), ("Eager", "torch.compile", "Export")
    tables.table(
        "Mean µs with TF32",
        "Problem",
        "Replies",
        "Right",
        *columns,
        "Over eager",
        "Over torch.compile",
        "Remark",
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(paths)) as pool:
        entries = export_all(paths, options.runs, Path(folder))
        jobs = {
            pool.submit(judge.judge, name, path, entries[name].export, is_large(path)): name
            for name, path in paths.items()
        }
        for job in as_completed(jobs):
            name, entry, found = jobs[job], entries[jobs[job]], job.result()
            times = found.eager_us, found.compiled_us, found.export_us
            is_right, remark = (
                bool(found.export_us) if entry.export else None,
                f"{entry.remark} {found.remark}",
            )
            tables.row(name, entry.replies, is_right, *times, *speedups(found), remark)
    tables.note(summary(job.result() for job in jobs))


if __name__ == "__main__":
    cli.run(main)
