"""Does KernelBench accept an export? Gives each FILE to `eval_kernel_against_ref`, from the checkout.

KernelBench's package imports clients for language models, which its evaluation never calls. Inert modules
stand in for those that are not installed. It draws its inputs on the CPU, which takes about 10 s a trial for
the largest, and `--timed` draws two more. Each file has a process of its own.
"""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

from evolve.evaluator import device
from evolve.evaluator.protocol import UsageError
from evolve.programs import program

from ..helpers import cli, programs

CLIENTS = ("dotenv", "litellm", "openai")
Verdict = tuple[bool, bool, float | None, str | None, float | None, str]


def absent() -> list[str]:
    return [name for name in CLIENTS if name not in sys.modules and not find_spec(name)]


def load(checkout: Path) -> ModuleType:
    if not (checkout / "src" / "kernelbench" / "eval.py").is_file():
        raise UsageError(f"{checkout} holds no src/kernelbench/eval.py. Give a checkout of KernelBench.")
    sys.modules.update({name: MagicMock() for name in absent()})
    sys.path.insert(0, str((checkout / "src").resolve()))
    try:
        return importlib.import_module("kernelbench.eval")
    except ModuleNotFoundError as error:
        raise UsageError(f"KernelBench needs {error.name}. Install it.") from None


def evaluate(checkout: Path, problem: str, source: str, trials: int, timed: bool) -> Verdict:
    os.dup2(2, 1)  # Out of the table's way.
    result = load(checkout).eval_kernel_against_ref(
        problem,
        source,
        num_correct_trials=trials,
        measure_performance=timed,
        backend="triton" if "triton" in source else "cuda",  # Triton reads a kernel's text from its file.
    )
    times = [1e3 * ms if ms > 0 else None for ms in (result.runtime, result.ref_runtime)]
    said = "; ".join(f"{k}: {v}" for k, v in result.metadata.items() if k not in ("hardware", "device"))
    trials_us = [f"{1e3 * result.runtime_stats[end]:.0f}" for end in ("min", "max") if result.runtime_stats]
    return result.compiled, result.correctness, times[0], " to ".join(trials_us), times[1], said[:400]


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("files", nargs="+", metavar="PROBLEM=FILE", help="a file, or a number in level 1")
    parser.add_argument("--kernelbench", type=Path, required=True, metavar="PATH", help="a checkout")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--trials", type=cli.count, default=1, help="inputs to check on")
    parser.add_argument("--timed", action="store_true", help="take KernelBench's times too")
    given = parser.parse_intermixed_args()
    level, pairs = {str(number): path for number, path in programs.level_1(given.kernelbench).items()}, {}
    for argument in given.files:
        problem, equals, file = argument.partition("=")
        if not equals:
            raise UsageError(f"{argument} names no problem. Write it like 23=submission.py.")
        pairs[argument] = [
            program.read(path, "file") for path in (level.get(problem, Path(problem)), Path(file))
        ]
    if (card := programs.use_only_gpu(given.gpu)) == device.CPU:
        raise UsageError("KernelBench's evaluation needs a GPU. Run this on a machine with one.")
    table = cli.Tables(card.name, given.json)
    table.table(
        "KernelBench's own evaluation",
        "File",
        "Compiled",
        "Correct",
        "µs",
        "Range",
        "Reference µs",
        "It says",
    )
    for argument, (problem, source) in pairs.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            job = pool.submit(evaluate, given.kernelbench, problem, source, given.trials, given.timed)
            failure = job.exception()
            table.row(
                argument, *((None, False, None, None, None, repr(failure)[:400]) if failure else job.result())
            )
    table.note(f"Inert modules stood in for: {', '.join(absent()) or 'none'}.")


if __name__ == "__main__":
    cli.run(main)
