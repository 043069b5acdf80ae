"""The CPU time of a call to an exported op, beside the same kernel with no guards, and `torch.compile`.

It exports an RMSNorm whose kernel is torch's own fused one, as a function and as a module. The tensors are
tiny, and the programs take turns in tight loops.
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

CALLS, ROUNDS = 200, 50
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


def least_us(calls: list[Callable[[], Any]]) -> list[float]:
    """Each one's time in its best round, which is the least disturbed by other processes."""
    best = [float("inf")] * len(calls)
    for _ in range(ROUNDS):
        for index, call in enumerate(calls):
            started = time.perf_counter()
            for _ in range(CALLS):
                call()
            best[index] = min(best[index], 1e6 * (time.perf_counter() - started) / CALLS)
    return best


def main() -> None:
    options, device = cli.options(__doc__).parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    x, layer = torch.randn(4, 64, device=device), Norm().to(device)
    tables = cli.Tables(torch.cuda.get_device_name() if device == "cuda" else "CPU", options.json)
    tables.table(
        "µs a call", "Target", "The kernel alone", "The export", "The guards", "Eager", "torch.compile"
    )
    with tempfile.TemporaryDirectory() as folder:
        (seed := Path(folder, "seed.py")).write_text(KERNELS)
        kernels = runpy.run_path(str(seed))
        unguarded = type("Unguarded", (Norm,), {"forward": kernels["forward"]})().to(device)
        targets: list[tuple[str, Any, Any, Any]] = [
            ("A function", rms_norm, kernels["rms_norm"], (x, layer.weight.detach())),
            ("A module", layer, unguarded, (x,)),
        ]
        for name, target, kernel, inputs in targets:
            fast = evolve.optimize(
                target, [inputs], runs_dir=folder, seed_file=seed, compile=False, iterations=0
            )
            with torch.no_grad():
                programs = kernel, fast, target, torch.compile(target)
                alone, guarded, *others = least_us([functools.partial(each, *inputs) for each in programs])
                assert fast.uses_kernel(*inputs), fast.why_original(*inputs)
            tables.row(name, alone, guarded, guarded - alone, *others)


if __name__ == "__main__":
    cli.run(main)
