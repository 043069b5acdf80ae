"""Does the check refuse wrong programs and pass right ones? KernelBench's own check stands beside it.

Problems are drawn from levels 1 to 3, in proportion to the levels' sizes, and shrunk to fit the CPU. One that
cannot be shrunk is listed, and the level's next draw replaces it. Each gives wrong programs, which drop a
bias, an activation, a scale, a tail or a write, and right ones: reordered, in float64 and compiled. A mutant
that a float64 oracle cannot tell from the reference is set aside.

KernelBench's check is the checkout's `run_and_check_correctness`, with five trials. evolve's is the judge's
own code for loading a task, examining it and comparing each case, in this process and on one thread, with
no sandbox and no timing. Verdicts are cached until the program or the check changes.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from evolve import evaluator
from evolve.evaluator import formats
from evolve.evaluator.protocol import Problem, UsageError
from tests import judging

from ..helpers import cli
from . import kernelbench_eval
from .mutation import oracle, programs, shrinking
from .mutation.programs import RIGHT, WRONG, Program

SEED, TRIALS = 0, 5
SHARES = {1: 0.4, 2: 0.4, 3: 0.2}
CHECK = ("formats/kernelbench/*.py", "formats/state.py", "judge/trial.py", "rounding.py", "closeness.py")


@dataclass(frozen=True)
class Outcome:
    problem: str
    program: Program
    kernelbench_passes: bool | None  # None if its check cannot run the reference.
    refusal: str | None  # By evolve.


class Cache:
    """Results by function and arguments. They are dropped when a file that they depend on changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def of(self, function: Callable[..., Any], *files: Any) -> Callable[..., Any]:
        code = [Path(file).read_text() for file in files]

        def cached(*arguments: Any) -> Any:
            path = (
                self.folder / hashlib.sha256(repr((function.__name__, code, arguments)).encode()).hexdigest()
            )
            if not path.exists():
                path.write_text(json.dumps(function(*arguments)))
            return json.loads(path.read_text())

        return cached


def as_problem(source: str) -> Problem:
    return Problem("shrunk", "kernelbench", {"reference.py": source}, {})


@functools.lru_cache(1)
def task_of(problem: str) -> Any:
    torch.compiler.reset()
    return judging.examined(as_problem(problem))


def by_evolve(problem: str, source: str) -> str | None:
    try:
        return judging.refusal(task_of(problem), source)
    except UsageError as error:
        return f"the task does not load: {error}"


def by_kernelbench(checkout: Path, problem: str, source: str) -> bool | None:
    check = kernelbench_eval.load(checkout).run_and_check_correctness
    models = shrinking.build(problem, "Model"), shrinking.build(source, "ModelNew")
    get_inputs = shrinking.execute(problem)["get_inputs"]
    log = io.StringIO()
    with (
        mock.patch("torch.cuda.synchronize"),
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        try:
            return bool(check(*models, get_inputs, {}, TRIALS, device=torch.device("cpu")).correctness)
        except RuntimeError:
            return None


def drawn(
    checkout: Path, seed: int, count: int, cache: Cache, table: cli.Tables
) -> Iterator[tuple[str, str]]:
    shrink = cache.of(shrinking.shrink, shrinking.__file__)
    table.table("The draw", "Problem", "Used", "Shrunk to, or why not")
    for level, share in SHARES.items():
        paths, wanted = sorted(checkout.glob(f"KernelBench/level{level}/[0-9]*.py")), round(share * count)
        random.Random(f"{seed} {level}").shuffle(paths)
        while wanted:
            if not paths:
                raise UsageError(f"{checkout} has too few problems of level {level}. Lower --problems.")
            path = paths.pop()
            name, (source, note) = f"{level}/{path.stem}", shrink(path.read_text())
            table.row(name, bool(source), note)
            if source:
                wanted -= 1
                yield name, source


def report(outcomes: list[Outcome], same: list[str], table: cli.Tables) -> None:
    table.table("Refusals", "Kind", "Programs", "Set aside", "KernelBench refuses", "evolve refuses")
    groups = [*((kind, [kind]) for kind in WRONG), ("all wrong", WRONG)]
    for title, kinds in [*groups, *((kind, [kind]) for kind in RIGHT), ("all right", RIGHT)]:
        some = [each for each in outcomes if each.program.kind in kinds]
        theirs = sum(each.kernelbench_passes is False for each in some)
        ours = sum(bool(each.refusal) for each in some)
        table.row(title, len(some), sum(kind in kinds for kind in same), theirs, ours)
    if unjudged := sum(each.kernelbench_passes is None for each in outcomes):
        table.note(f"KernelBench's check cannot run the reference of {unjudged} of these programs.")
    columns = ("Problem", "Kind", "Place", "KernelBench passes", "evolve's refusal")
    table.table("Wrong programs that evolve passes, and right ones that either check refuses", *columns)
    for each in outcomes:
        is_refused = each.refusal or not each.kernelbench_passes
        if is_refused if each.program.kind in RIGHT else not each.refusal:
            table.row(each.problem, *each.program[:2], each.kernelbench_passes, each.refusal)


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--kernelbench", type=Path, required=True, metavar="PATH", help="a checkout")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--problems", type=cli.count, default=40, metavar="N")
    parser.add_argument("--kinds", nargs="+", choices=WRONG + RIGHT, default=WRONG + RIGHT, metavar="KIND")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "evolve-mutations"))
    given = parser.parse_args()
    kernelbench_eval.load(given.kernelbench)
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(given.cache.resolve() / "inductor")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    cache, table = Cache(given.cache), cli.Tables("CPU", given.json)
    check = sorted(path for pattern in CHECK for path in Path(evaluator.__file__).parent.glob(pattern))
    differs, theirs = cache.of(oracle.differs, oracle.__file__), cache.of(by_kernelbench)
    ours = cache.of(by_evolve, *check)
    outcomes, same = [], []
    for name, problem in drawn(given.kernelbench, given.seed, given.problems, cache, table):
        seed = formats.get("kernelbench").seeds(as_problem(problem), "cpu")["torch.compile"]
        for program in (*programs.made_from(problem, given.seed), Program("compiled", "", seed)):
            if program.kind not in given.kinds:
                continue
            if program.kind in WRONG and not differs(program.source):
                same.append(program.kind)
                continue
            passes = theirs(given.kernelbench, problem, program.source)
            outcomes.append(Outcome(name, program, passes, ours(problem, program.source)))
    report(outcomes, same, table)


if __name__ == "__main__":
    cli.run(main)
