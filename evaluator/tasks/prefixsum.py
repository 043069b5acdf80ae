"""The inclusive prefix sum of a float32 vector: GPU MODE's `prefixsum_v2`."""

import math
from typing import Any

import torch

from ..closeness import difference
from ..task import Case, Task, returning

LONGEST_CHAIN = 1 << 20  # Dependent additions allowed for: one per tile of 256, at the ranked size.
PIECE = 1 << 25


class PrefixSum(Task):
    name = "prefixsum"
    leaderboard = "prefixsum_v2"
    description = """\
Scan a vector. `custom_kernel((x, out))` gets `x`, a contiguous float32 tensor of any length n from 1 up, and
`out`, an uninitialised tensor like it. It returns the inclusive prefix sums as a float32 tensor of shape
(n,), normally `out`. The data is `randn`. Each sum must be within `2**-23 * sqrt(min(n, 2**20))` times the
largest magnitude in `x.double().cumsum(0)`, and sums of small integers must be exact. Where a sum is near
zero the leaderboard allows only `1e-5 * sqrt(n)`, so do not carry a float32 total through every tile in
turn."""
    baseline = returning("torch.cumsum(data[0], 0, out=data[1])")
    baseline_name = "torch.cumsum"
    outputs = (1,)
    timeout = 60.0  # A program may build CUB with nvcc.

    def tests(self) -> list[Case]:
        ranked = self.benchmarks()[-1]["size"]
        official = [{"size": size} for size in (1023, 1024, 1025, 2048, 4096)]
        # Alternating large and small sizes exposes a stale flag from the previous call.
        sizes = (ranked // 8 + 4099, 3, ranked, 70_001, 2, ranked // 64 - 2)
        return [*official, {"size": 1}, *({"size": size, "data": "integers"} for size in sizes)]

    def benchmarks(self) -> list[Case]:
        return [{"size": 262_144 << step} for step in range(11 if self.device.type == "cuda" else 3)]

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator(self.device).manual_seed(seed)
        x = torch.empty(case["size"], device=self.device)
        if case.get("data") == "integers":
            # Small and never zero: float32 adds them exactly in any order, and each one shows in the sums.
            x.random_(-4, 4, generator=generator).mul_(2).add_(1)
        else:
            x.normal_(generator=generator)
        return x, torch.empty_like(x)

    def reference(self, data: Any) -> torch.Tensor:
        sums = torch.empty_like(data[0])
        carry = sums.new_zeros((), dtype=torch.float64)
        for piece, into in zip(data[0].split(PIECE), sums.split(PIECE), strict=True):
            wide = piece.double()
            wide[0] += carry
            into.copy_(wide.cumsum_(0))
            carry = wide[-1].clone()
        return sums

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        if case.get("data") == "integers":
            return difference(output, expected)
        # Roundings add up as a random walk, whose steps are at most half an ulp of the largest sum.
        steps = min(len(expected), LONGEST_CHAIN)
        tolerance = torch.finfo(torch.float32).eps * _largest(expected) * math.sqrt(steps)
        pieces = zip(output.split(PIECE), expected.split(PIECE), strict=True)
        if all(_largest(got - wanted) <= tolerance for got, wanted in pieces):  # Quicker than `difference`.
            return None
        return difference(output, expected, atol=tolerance)

    def traffic(self, case: Case) -> tuple[int, int]:
        return 4 * case["size"], 4 * case["size"]


def _largest(values: torch.Tensor) -> float:
    least, most = values.aminmax()
    return torch.maximum(-least, most).item()


TASK = PrefixSum
