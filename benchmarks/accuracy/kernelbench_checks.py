"""Does `check` pass the reference and refuse zeros, on KernelBench's problems?

The problems are fixed by rule: numbers 1, 11, 21, ... 91 of level 1. Each has one judge, which is given the
reference as `ModelNew`, and then a `ModelNew` that returns zeros of the right shape. Beside the verdicts
stands whether KernelBench's own comparison, with the tolerance in the checkout, would pass those zeros.
"""

from __future__ import annotations

import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

from evolve.evaluator import device
from evolve.evaluator.protocol import Result, UsageError
from evolve.programs import program

from ..helpers import cli, programs
from ..helpers.judges import Judges
from . import kernelbench_eval

BY_RULE = range(1, 101, 10)
REFERENCE = "\n\nclass ModelNew(Model):\n    pass\n"
ZEROS = """

class ModelNew(Model):
    def forward(self, *inputs):
        return super().forward(*inputs).zero_()
"""


def zeros_pass(path: Path, card: device.Card, tolerance: float) -> str:
    """As `allclose(expected, zeros)` has it, where the relative tolerance is a share of the zeros."""
    try:
        problem = runpy.run_path(str(path))
        torch.manual_seed(42)
        with torch.device("cpu" if card == device.CPU else "cuda"), torch.no_grad():
            expected = problem["Model"](*problem["get_init_inputs"]())(*problem["get_inputs"]())
        largest = float(expected.abs().max())
    except Exception as error:  # noqa: BLE001 - a cell of the table
        return f"unknown: {error!r}"[:200]
    return f"{'passes' if largest <= tolerance else 'refuses'}: the largest output is {largest:.3g}"


def by_kernelbench(checkout: Path, paths: list[Path], card: device.Card) -> tuple[float, dict[Path, str]]:
    tolerance = kernelbench_eval.load(checkout).get_tolerance_for_precision(torch.float32)
    return tolerance, {path: zeros_pass(path, card, tolerance) for path in paths}


def verdict(result: Result) -> str:
    return f"{result.status}: {result.reason}"[:240] if result.reason else result.status


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--kernelbench", type=Path, required=True, metavar="PATH", help="a checkout")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--only", type=int, nargs="+", default=BY_RULE, metavar="N", help="not by the rule")
    parser.add_argument("--also", type=int, nargs="+", default=(), metavar="N", help="beside the rule's")
    given = parser.parse_args()
    level, numbers = programs.level_1(given.kernelbench), list(dict.fromkeys([*given.only, *given.also]))
    if missing := set(numbers) - level.keys():
        raise UsageError(f"Level 1 has no problem {min(missing)}. Its last is {max(level)}.")
    card = programs.use_only_gpu(given.gpu)
    table, held = cli.Tables(card.name, given.json), 0
    paths = [level[number] for number in numbers]
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))  # It ends before any judge starts.
    asked = pool.submit(by_kernelbench, given.kernelbench, paths, card)
    with Judges(paths, card) as judges:
        tolerance, theirs = asked.result()
        pool.shutdown()
        columns = (
            "Problem",
            "By the rule",
            "The reference",
            "µs",
            "Zeros",
            f"Zeros, by KernelBench's {tolerance}",
        )
        table.table("`check` on KernelBench's level 1", *columns, "Seconds")
        for number in numbers:
            source = program.read(path := level[number], "problem")
            right, zeros = judges.check(path, [source + REFERENCE, source + ZEROS])
            held += right.status == "ok" and zeros.status == "wrong"
            cells = (
                verdict(right),
                right.time_us,
                verdict(zeros),
                theirs[path],
                right.seconds + zeros.seconds,
            )
            table.row(path.stem, number in BY_RULE, *cells, reference=asdict(right), zeros=asdict(zeros))
    table.note(f"For {held} of {len(numbers)}, the reference is `ok` and zeros are `wrong`.")


if __name__ == "__main__":
    cli.run(main)
