"""The CPU time of a call to an exported op, beside the same kernel with no guards, and `torch.compile`.

It exports an RMSNorm whose kernel is torch's own fused one, as a function and as a module. The tensors are
tiny, and the programs take turns in tight loops. The second table has the backward pass too, and divides
the time of a chain of calls by their number.
"""

import functools
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import evolve

from ..helpers import cli

CALLS, ROUNDS, CHAIN = 200, 50, 10
KERNELS = """\
import torch


def rms_norm(x, weight):
    return torch.rms_norm(x, [64], weight, 1e-6)


def forward(self, x):
    return torch.rms_norm(x, [64], self.weight, 1e-6)
"""


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Longer than it need be, so that the kernel clearly wins and the op uses it."""
    squares = torch.stack([part.pow(2).sum(-1, keepdim=True) for part in x.chunk(8, -1)])
    return weight * x * torch.rsqrt(squares.sum(0) / 64 + 1e-6)


class Norm(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(x, self.weight)


def least_us(calls: list[Callable[[], Any]], count: int = CALLS) -> list[float]:
    """Each one's time in its best round, which is the least disturbed by other processes."""
    best = [float("inf")] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            started = time.perf_counter()
            for _ in range(count):
                call()
            best[index] = min(best[index], 1e6 * (time.perf_counter() - started) / count)
    return best


def chain(function: Callable[..., torch.Tensor], x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    for _ in range(CHAIN):
        x = function(x, *rest)
    return x


def training_us(
    kernel: Any, fast: Any, inputs: tuple[torch.Tensor, ...], weight: torch.Tensor
) -> list[float]:
    """For the kernel alone, the export, and the export in a compiled graph."""

    def both_passes(step: Any, function: Any) -> None:
        torch.autograd.grad(step(function, *inputs), [inputs[0], weight], inputs[0])

    programs = (chain, kernel), (chain, fast), (torch.compile(chain, fullgraph=True), fast)
    return [
        us / CHAIN for us in least_us([functools.partial(both_passes, *each) for each in programs], CHAIN)
    ]


def main() -> None:
    options, device = cli.options(__doc__).parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    x, layer = torch.randn(4, 64, device=device, requires_grad=True), Norm().to(device)
    tables = cli.Tables(torch.cuda.get_device_name() if device == "cuda" else "CPU", options.json)
    tables.table(
        "µs a call", "Target", "The kernel alone", "The export", "The guards", "Eager", "torch.compile"
    )
    with tempfile.TemporaryDirectory() as folder:
        (seed := Path(folder, "seed.py")).write_text(KERNELS)
        kernels = runpy.run_path(str(seed))
        unguarded = type("Unguarded", (Norm,), {"forward": kernels["forward"]})().to(device)
        unguarded.weight, training = layer.weight, {}
        targets: list[tuple[str, Any, Any, Any]] = [
            ("A function", rms_norm, kernels["rms_norm"], (x, layer.weight)),
            ("A module", layer, unguarded, (x,)),
        ]
        for name, target, kernel, inputs in targets:
            fast = evolve.optimize(
                target, [inputs], backward=True, runs_dir=folder, seed_file=seed, compile=False, iterations=0
            )
            with torch.no_grad():
                programs = kernel, fast, target, torch.compile(target)
                alone, guarded, *others = least_us([functools.partial(each, *inputs) for each in programs])
                assert fast.uses_kernel(*inputs), fast.why_original(*inputs)
            tables.row(name, alone, guarded, guarded - alone, *others)
            training[name] = training_us(kernel, fast, inputs, layer.weight)
    tables.table("µs for both passes", "Target", "The kernel alone", "The export", "The export, compiled")
    for name, times in training.items():
        tables.row(name, *times)


if __name__ == "__main__":
    cli.run(main)
