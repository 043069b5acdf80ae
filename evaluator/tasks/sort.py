"""A float32 vector in ascending order: GPU MODE's `sort_v2`."""

import math
import random
from typing import Any

import torch

from ..task import Case, Task, returning

# The leaderboard adds a case's seed to its values. Here that is the `offset`, and the seed stays secret.
TESTS = {1023: 4242, 1024: 5236, 1025: 1001, 2048: 5531, 4096: 9173}
BENCHMARKS = {100_000: 54352, 500_000: 93246, 1_000_000: 6256, 10_000_000: 8841, 100_000_000: 6252}
OFFSET = 6252
EXTREMES = (-math.inf, -3e38, -1.0, -1e-45, -0.0, 0.0, 1e-45, 3e38, math.inf)


class Sort(Task):
    name = "sort"
    leaderboard = "sort_v2"
    description = """\
Sort a vector. `custom_kernel((x, out))` gets `x`, a contiguous float32 tensor of any length from 1 up, which
it must not change, and `out`, an uninitialised tensor like it. It returns the values in ascending order,
normally in `out`, exactly equal to `torch.sort(x).values`. The timed data is a roughly square matrix,
flattened, whose row i is `randn + offset + i`; the offset is up to 1,300 above the case's. The result must be
right for any other values too: negative, repeated, infinite, subnormal, in any order. There is no NaN."""
    baseline = returning("torch.sort(data[0]).values")
    baseline_name = "torch.sort"
    outputs = (1,)
    timeout = 90.0  # A program may build CUB with nvcc.

    def tests(self) -> list[Case]:
        ranked = self.benchmarks()[-1]["size"]
        middle = ranked // 32 + 6
        return [
            *({"size": size, "offset": offset} for size, offset in TESTS.items()),
            *({"size": size} for size in (1, 2, 3)),
            {"size": middle, "data": "bits"},
            {"size": middle, "offset": -20_000},
            {"size": 70_001, "offset": -100},
            {"size": middle, "data": "shuffled"},
            {"size": middle, "data": "repeats"},
            # At the ranked size, where a program may take another path.
            {"size": ranked, "data": "outliers"},
            # The leaderboard's secret seed makes offsets so large that few values differ, or none.
            {"size": ranked, "offset": 2_000_000_000},
            {"size": middle, "offset": 10**15},
        ]

    def benchmarks(self) -> list[Case]:
        if self.device.type == "cuda":
            return [{"size": size, "offset": offset} for size, offset in BENCHMARKS.items()]
        return [{"size": size, "offset": OFFSET} for size in (10_000, 100_000)]

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        draw, generator = random.Random(seed), torch.Generator(self.device).manual_seed(seed)
        size, kind = case["size"], case.get("data")
        # Each of the leaderboard's 100 samples raises the seed by 13.
        x = self._rows(size, case.get("offset", OFFSET) + 13 * draw.randrange(101), generator)
        if kind == "bits":
            x.view(torch.int32).random_(-(2**31), 2**31, generator=generator)
            x.nan_to_num_(0.0)
        elif kind == "shuffled":
            x = x[torch.randperm(size, device=self.device, generator=generator)]
        elif kind == "repeats":
            x.random_(-3, 4, generator=generator)
        if kind in ("bits", "outliers"):  # Too few for a sample of the input to find.
            x[draw.sample(range(size), len(EXTREMES))] = x.new_tensor(EXTREMES)
        return x, torch.empty_like(x)

    def _rows(self, size: int, offset: int, generator: torch.Generator) -> torch.Tensor:
        rows = math.isqrt(size)
        noise = torch.randn(rows, -(-size // rows), device=self.device, generator=generator)
        means = torch.arange(rows, device=self.device).add_(offset).float()
        return noise.add_(means[:, None]).view(-1)[:size]

    def reference(self, data: Any) -> torch.Tensor:
        return torch.sort(data[0]).values

    def traffic(self, case: Case) -> tuple[int, int]:
        return 4 * case["size"], 4 * case["size"]


TASK = Sort
