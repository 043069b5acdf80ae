"""Which problems load? Every GPU MODE problem and every file of KernelBench's level 1, on one GPU.

Each is found, loaded and examined as `--task` does it: the reference has to pass the check in every case,
and the check is tried on zeros and on the untouched input. Nothing is timed. The table has each exception,
with its cause, and each warning.

A GPU MODE problem has a process of its own, since all name their modules alike. KernelBench's files are
large, so they follow each other in one process. One that runs out of memory is tried again alone.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from evolve.evaluator import device, formats
from evolve.evaluator.judge import task_check
from evolve.evaluator.protocol import UsageError

from ..helpers import cli, harness, programs

AT_ONCE, SECONDS = 8, 300
CROWDED = re.compile(r"(?i)(out of|free) memory|_ALLOC_|_NOT_INITIALIZED|_INTERNAL_ERROR|_EXECUTION_FAILED")


@dataclass(frozen=True)
class Finding:
    path: Path
    cause: str | None = None
    warnings: Sequence[str] = ()
    seconds: float = 0.0


def examine(path: Path, card: device.Card) -> Finding:
    started, place = time.monotonic(), torch.device("cpu" if card == device.CPU else "cuda")
    try:
        warnings = task_check.examine(formats.load(formats.find(str(path)), place))
    except UsageError as error:
        return Finding(path, str(error), seconds=time.monotonic() - started)
    except Exception as error:  # noqa: BLE001 - a row of the table
        return Finding(path, f"evolve's own fault: {error!r}", seconds=time.monotonic() - started)
    return Finding(path, None, warnings, time.monotonic() - started)


def work(paths: Sequence[Path], card: device.Card, line: Connection) -> None:
    """Stops at a failure, which may have spoiled the process."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(1)  # As in a judge.
    for path in paths:
        line.send(finding := examine(path, card))
        if finding.cause:
            return
        gc.collect()
        torch.cuda.empty_cache()


@dataclass
class Worker:
    process: BaseProcess
    paths: deque[Path]
    deadline: float


def findings(batches: Sequence[Sequence[Path]], card: device.Card, at_once: int) -> Iterator[Finding]:
    """A forked process takes each batch, and another takes what a failure leaves of it."""
    waiting, fork = deque(deque(batch) for batch in batches if batch), multiprocessing.get_context("fork")
    running: dict[Connection, Worker] = {}
    gc.freeze()  # Or each collection would go through all of torch.
    while waiting or running:
        while waiting and len(running) < at_once:
            (near, far), paths = fork.Pipe(duplex=False), waiting.popleft()
            process = fork.Process(target=work, args=(paths, card, far), daemon=True)
            process.start()
            far.close()
            running[near] = Worker(process, paths, time.monotonic() + SECONDS)
        wait(list(running), timeout=1)
        for line, worker in list(running.items()):
            if not (finding := hear(line, worker)):
                continue
            yield finding
            if finding.cause or not worker.paths:
                worker.process.kill()
                worker.process.join()
                line.close()
                del running[line]
                waiting.extendleft([worker.paths] if worker.paths else [])


def hear(line: Connection, worker: Worker) -> Finding | None:
    if not line.poll():
        late = time.monotonic() > worker.deadline
        return Finding(worker.paths.popleft(), f"no answer in {SECONDS} s") if late else None
    path, worker.deadline = worker.paths.popleft(), time.monotonic() + SECONDS
    try:
        finding: Finding = line.recv()
    except EOFError:
        worker.process.join()
        return Finding(path, f"its process ended with status {worker.process.exitcode}")
    return finding


def census(folders: Sequence[Path], files: Sequence[Path], card: device.Card) -> Iterator[Finding]:
    crowded = []
    at_once = min(AT_ONCE, len(os.sched_getaffinity(0)))
    for finding in findings([files, *([folder] for folder in folders)], card, at_once):
        if finding.cause and CROWDED.search(finding.cause):
            crowded.append(finding.path)
        else:
            yield finding
    batches = [[path for path in crowded if path in files], *([path] for path in crowded if path in folders)]
    yield from findings(batches, card, at_once=1)


def name(path: Path) -> str:
    return path.stem if path.is_file() else f"{path.parent.name}/{path.name}"


def summary(title: str, paths: Sequence[Path], found: dict[Path, Finding]) -> str:
    seen = [found[path] for path in paths if path in found]
    loaded = [each for each in seen if not each.cause]
    slowest = sorted(seen, key=lambda each: -each.seconds)[:3]
    return (
        f"{title}: {len(loaded)} of {len(paths)} load, {sum(bool(each.warnings) for each in loaded)} of them "
        f"with a warning. {len(seen) - len(loaded)} do not, and {len(paths) - len(seen)} were not reached. "
        f"The slowest: {', '.join(f'{name(each.path)}, {each.seconds:.1f} s' for each in slowest)}."
    ) + "".join(f" Not reached: {name(path)}." for path in paths if path not in found)


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--reference-kernels", type=Path, metavar="PATH", help="a checkout")
    parser.add_argument("--kernelbench", type=Path, metavar="PATH", help="a checkout")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--only", nargs="+", default=[""], metavar="START", help="of a name: linalg/, 23_")
    given = parser.parse_args()
    if not (given.reference_kernels or given.kernelbench):
        raise UsageError("There is nothing to count. Give --reference-kernels, --kernelbench or both.")
    tasks = given.reference_kernels and harness.problems_in(given.reference_kernels).glob("*/*/task.yml")
    folders = sorted(path.parent for path in tasks or ())
    files = list(programs.level_1(given.kernelbench).values()) if given.kernelbench else []
    folders, files = ([p for p in each if name(p).startswith(tuple(given.only))] for each in (folders, files))
    card = programs.use_only_gpu(given.gpu)
    table, found = cli.Tables(card.name, given.json), {}
    table.table("Exceptions and warnings", "Problem", "Loads", "Cause, or warnings")
    try:
        for finding in census(folders, files, card):
            found[finding.path] = finding
            if said := finding.cause or " ".join(finding.warnings):
                table.row(name(finding.path), not finding.cause, said)
    finally:
        for title, paths in (("GPU MODE", folders), ("KernelBench, level 1", files)):
            if paths:
                table.note(summary(title, paths, found))


if __name__ == "__main__":
    cli.run(main)
