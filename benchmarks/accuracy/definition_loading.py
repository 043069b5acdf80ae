"""Which definitions load? SOL-ExecBench's example problems, and FlashInfer-Bench's definitions.

Each is read with all of its workloads, as `--task` reads it, and is then examined as a judge does: the
reference has to run and pass its own check, and the check has to refuse zeros. Nothing is timed. On a CPU
only the smallest --workloads are examined, and only those whose tensors take under --most-mib.

FlashInfer-Bench's data set has left its repository, so a checkout's history is searched for the last commit
that held it. A trace set's folder will do too. A definition that has no workloads there is tried once more,
with one that is made up: every variable axis is 16, every scalar is 1, and every tensor is random.
Indices cannot be made up, so a definition that takes them lacks its data files.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from evolve.evaluator import device, formats
from evolve.evaluator.formats.sol_execbench import definition, workloads
from evolve.evaluator.formats.sol_execbench.spec import Spec
from evolve.evaluator.judge import task_check
from evolve.evaluator.protocol import UsageError

from ..helpers import cli, programs

LOADS, NO_WORKLOADS, TOO_LARGE = "loads", "has no workloads", "is read, but is too large to examine here"
CAUSES = {
    "has no workloads": NO_WORKLOADS,
    "the data file": "lacks its data files",
    "is a sampling problem": "is a sampling problem",
    "would be called with": "lists its inputs in another order than its reference takes them",
    "needs a GPU": "needs a GPU",
    "Blackwell": "needs Blackwell",
    "refuses its own reference": "has a reference whose result is not finite",
    "the task is at fault": "has a reference that fails on these inputs",
}


@dataclass(frozen=True)
class Machine:
    card: device.Card
    most_workloads: int
    most_bytes: int


def outcome(path: Path, machine: Machine) -> tuple[str, str]:
    """One of a few phrases, and the error or the warnings behind it."""
    card = machine.card
    try:
        problem = formats.find(str(path))
        if card == device.CPU:
            spec = Spec.of(problem)
            both = zip(problem.spec["workloads"], spec.workloads, strict=True)
            fit = [
                kept for kept, each in both if workloads.bytes_of(spec.definition, each) <= machine.most_bytes
            ]
            if not fit:
                return TOO_LARGE, ""
            problem = replace(problem, spec=problem.spec | {"workloads": fit[: machine.most_workloads]})
        formats.get(problem.format).try_out(problem, card.short_name)
        task = formats.load(problem, torch.device("cpu" if card == device.CPU else "cuda"))
        return LOADS, " ".join(task_check.examine(task))
    except UsageError as error:
        return next((cause for sign, cause in CAUSES.items() if sign in str(error)), "is refused"), str(error)


def with_made_up_workload(path: Path, folder: Path) -> Path:
    (copy := folder / path.name).write_bytes(path.read_bytes())
    copy.with_suffix(".jsonl").write_text(workloads.example(definition.read(copy), as_trace=True))
    return copy


def trace_set(checkout: Path, scratch: Path) -> Path:
    if (checkout / "definitions").is_dir():
        return checkout
    git, folder = ["git", "-C", str(checkout)], "flashinfer_trace"
    log = [*git, "log", "-1", "--format=%H", "--diff-filter=D", "--", f"{folder}/definitions"]
    if not (removal := subprocess.run(log, capture_output=True, text=True).stdout.strip()):
        raise UsageError(f"{checkout} is no trace set, and has none in its history. Give a full clone.")
    packed = subprocess.run([*git, "archive", f"{removal}^", folder], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", scratch], input=packed.stdout, check=True)
    return scratch / folder


def census(table: cli.Tables, title: str, paths: Sequence[Path], machine: Machine) -> list[str]:
    table.table(title, "Problem", "Outcome", "Cause, or warnings")
    outcomes = []
    for path in paths:
        found, said = outcome(path, machine)
        outcomes.append(found)
        if found not in (LOADS, NO_WORKLOADS) or (said and found == LOADS):
            name = path.stem if path.is_file() else f"{path.parent.name}/{path.name}"
            table.row(name, found, re.sub(r"\S*/", "", said)[:240], said=said)
    counts = "; ".join(f"{found}, {count}" for found, count in Counter(outcomes).most_common())
    table.note(f"Of {len(paths)}: {counts}.")
    return outcomes


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--sol-execbench", type=Path, metavar="PATH", help="a checkout")
    parser.add_argument("--flashinfer-bench", type=Path, metavar="PATH", help="a checkout, or a trace set")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--workloads", type=cli.count, default=1, metavar="N", help="on a CPU")
    parser.add_argument("--most-mib", type=cli.count, default=512, metavar="N", help="on a CPU")
    given = parser.parse_args()
    if not (given.sol_execbench or given.flashinfer_bench):
        raise UsageError("There is nothing to count. Give --sol-execbench, --flashinfer-bench or both.")
    machine = Machine(programs.use_only_gpu(given.gpu), given.workloads, given.most_mib << 20)
    table = cli.Tables(machine.card.name, given.json)
    if given.sol_execbench:
        if not (found := sorted(given.sol_execbench.glob("examples/*/*/definition.json"))):
            raise UsageError(f"{given.sol_execbench} has no examples. Give a checkout of SOL-ExecBench.")
        census(table, "SOL-ExecBench's examples", [path.parent for path in found], machine)
    if given.flashinfer_bench:
        with tempfile.TemporaryDirectory() as scratch:
            paths = sorted((trace_set(given.flashinfer_bench, Path(scratch)) / "definitions").rglob("*.json"))
            outcomes = census(table, "FlashInfer-Bench's definitions", paths, machine)
            bare = [path for path, found in zip(paths, outcomes, strict=True) if found == NO_WORKLOADS]
            copies = [with_made_up_workload(path, Path(scratch)) for path in bare]
            census(table, "Those with no workloads, on one that is made up", copies, machine)


if __name__ == "__main__":
    cli.run(main)
