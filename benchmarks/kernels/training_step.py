"""Times exported ops, forward plus backward, against `torch.compile` and Liger, with no evolve in the path.

FOLDER holds fast_rms_norm.py, fast_swiglu.py and fast_cross_entropy.py: the exports of runs on the functions
in programs/training_ops.py, which docs/own-function.md describes. It needs a GPU, and `liger-kernel`.
"""

import importlib
import random
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from evolve.evaluator.protocol import UsageError

from ..helpers import cli

SAMPLES, PROFILED = 100, 10
Op = Callable[..., torch.Tensor]


def arguments(name: str) -> list[torch.Tensor]:
    def floats(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    if name == "rms_norm":
        return [floats(16_384, 4096), floats(4096)]
    if name == "swiglu":
        return [floats(8192, 14_336), floats(8192, 14_336)]
    return [floats(8192, 49_152), torch.randint(49_152, (8192,), device="cuda")]


def liger() -> dict[str, Op]:
    functional = importlib.import_module("liger_kernel.transformers.functional")
    return {
        "rms_norm": lambda x, weight: functional.liger_rms_norm(x, weight, 1e-6),
        "swiglu": functional.liger_swiglu,
        "cross_entropy": functional.liger_cross_entropy,
    }


class Step:
    """Both passes on fixed values. Liger overwrites its inputs, so each sample starts by restoring them."""

    def __init__(self, name: str, original: Op) -> None:
        inputs = arguments(name)
        output = original(*inputs)
        self._kept = [*inputs, torch.randn_like(output) if output.dim() else torch.ones_like(output)]
        self._live = [each.clone() for each in self._kept]
        self._flush = torch.empty(256 << 20, dtype=torch.int8, device="cuda")
        self.inputs = [each.requires_grad_(each.is_floating_point()) for each in self._live[:-1]]

    def restore(self) -> None:
        with torch.no_grad():
            for live, kept in zip(self._live, self._kept, strict=True):
                live.copy_(kept)
        self._flush.zero_()

    def run(self, op: Op) -> list[torch.Tensor]:
        output, leaves = op(*self.inputs), [each for each in self.inputs if each.requires_grad]
        return [output, *torch.autograd.grad(output, leaves, self._live[-1].to(output.dtype))]

    def by_events(self, ops: dict[str, Op]) -> dict[str, float]:
        """The median µs between two events. The ops take turns, and the CPU runs ahead of the GPU."""
        events: dict[str, list[Any]] = {name: [] for name in ops}
        for _ in range(SAMPLES):
            for name in random.sample(list(ops), len(ops)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                self.restore()
                start.record()
                self.run(ops[name])
                end.record()
                events[name].append((start, end))
        torch.cuda.synchronize()
        return {name: 1e3 * median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}

    def by_kernels(self, op: Op) -> float:
        """The median µs in its kernels, which leaves out any wait for the CPU."""
        sums = []
        for _ in range(PROFILED):
            self.restore()
            torch.cuda.synchronize()
            with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                self.run(op)
                torch.cuda.synchronize()
            sums.append(sum(each.self_device_time_total for each in profiled.key_averages()))
        return float(median(sums))

    def error(self, op: Op, original: Op) -> float:
        """The largest relative error, by norm, among the output and the gradients."""
        self.restore()
        pairs = zip(self.run(op), self.run(original), strict=True)
        return max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs)


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise UsageError("This times with CUDA events. Run it on a machine with a GPU.")
    sys.path[:0] = [str(options.folder), str(Path(__file__).parent / "programs")]
    tables, gains = cli.Tables(torch.cuda.get_device_name(), options.json), dict[str, list[float]]()
    columns = "Eager", "torch.compile", "Liger", "The export"
    tables.table("Forward plus backward, µs", "Op", "By", *columns, "Gain over the better", "Error")
    for name, theirs in liger().items():
        original = getattr(importlib.import_module("training_ops"), name)
        fast, step = getattr(importlib.import_module(f"fast_{name}"), name), Step(name, original)
        if reason := fast.why_original(*step.inputs):
            raise UsageError(f"fast_{name}.py does not run its kernel here: {reason}.")
        ops = dict(zip(columns, (original, torch.compile(original), theirs, fast), strict=True))
        for op in 3 * list(ops.values()):
            step.run(op)
        by_events, error = step.by_events(ops), step.error(fast, original)
        for method, times in (("events", by_events), ("kernels", {n: step.by_kernels(ops[n]) for n in ops})):
            gain = min(times["torch.compile"], times["Liger"]) / times["The export"]
            gains.setdefault(method, []).append(gain)
            tables.row(name, method, *times.values(), gain, error)
    for method, each in gains.items():
        tables.note(f"By {method}, the geometric mean of the gains is {geometric_mean(each):.3f}.")


if __name__ == "__main__":
    cli.run(main)
