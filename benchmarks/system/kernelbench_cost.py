"""What does it cost to screen a candidate for a KernelBench problem?

Each candidate runs the reference, and passes its output through a Triton kernel that no cache holds. A first
one goes alone. The others go as a search sends them: as many at once as the judge takes. The judges of all
the problems start side by side, and are then used one at a time.
"""

import contextlib
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evolve.evaluator import device, formats
from evolve.evaluator.client import Evaluator
from evolve.evaluator.protocol import Job, UsageError

from ..helpers import cli

CANDIDATE = """

import triton
import triton.language as tl


@triton.jit
def copy_{name}(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n), at < n)


class ModelNew(Model):
    def forward(self, *inputs):
        x = super().forward(*inputs).contiguous()
        copy_{name}[(triton.cdiv(x.numel(), 2048),)](x, out := torch.empty_like(x), x.numel(), 2048)
        return out
"""


def screen(judge: Evaluator, reference: str, count: int) -> float:
    """The seconds for each of `count` candidates."""
    jobs = [Job(reference + CANDIDATE.format(name=secrets.token_hex(4))) for _ in range(count)]
    started = time.monotonic()
    with ThreadPoolExecutor(judge.machine.jobs) as pool:
        for result in pool.map(judge.evaluate, jobs):
            if result.status != "ok":
                raise UsageError(f"A candidate is {result.status}: {result.reason}")
    return (time.monotonic() - started) / count


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("problems", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--candidates", type=cli.count, default=6)
    given = parser.parse_args()
    if (card := device.find("auto")) == device.CPU:
        raise UsageError("The candidates are Triton kernels. Run this on a machine with a GPU.")
    problems = [formats.find(str(path), precision="tf32") for path in given.problems]
    table = cli.Tables(card.name, given.json)
    table.table("Seconds a candidate", "Problem", "The reference, µs", "The first", "At once", "The others")
    with ThreadPoolExecutor() as pool:
        judges = list(pool.map(lambda problem: Evaluator(problem, card), problems))
    for problem, judge in zip(problems, judges, strict=True):
        with contextlib.closing(judge):
            first, others = (screen(judge, problem.files["reference.py"], n) for n in (1, given.candidates))
        table.row(problem.name, judge.machine.baseline_us, first, judge.machine.jobs, others)


if __name__ == "__main__":
    cli.run(main)
