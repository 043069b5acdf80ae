"""How often each byte occurs in a vector: GPU MODE's `histogram_v2`."""

import random
from typing import Any

import torch

from ..task import Case, Task, returning

BINS = 256


class Histogram(Task):
    name = "histogram"
    leaderboard = "histogram_v2"
    description = """\
Count bytes. `custom_kernel((x, out))` gets `x`, a contiguous uint8 tensor whose length is a multiple of 16,
and `out`, an uninitialised int64 tensor of shape (256,). The bytes are uniform, except that `contention`
percent of them, at random places, are set to one random value. It returns the exact count of each value as
an int64 tensor of shape (256,), in `out` or a new tensor."""
    baseline = returning("torch.bincount(data[0], minlength=256)")
    baseline_name = "torch.bincount"
    outputs = (1,)

    def tests(self) -> list[Case]:
        official = _cases((5120, 10), (7840, 10), (30_080, 10), (30_080, 90), (100_000, 10))
        # A constant input overflows a narrow counter. A small size after it exposes stale counts.
        return official + _cases((self.benchmarks()[-1]["size"] + 4112, 100), (16, 0))

    def benchmarks(self) -> list[Case]:
        unit = 1_310_720
        if self.device.type != "cuda":
            return _cases((unit // 4, 90), (unit, 10))
        return _cases(
            (unit, 10), (2 * unit, 10), (2 * unit, 40), (2 * unit, 90), (4 * unit, 10), (8 * unit, 10)
        )

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator, size = torch.Generator(self.device).manual_seed(seed), case["size"]
        x = torch.randint(BINS, (size,), dtype=torch.uint8, device=self.device, generator=generator)
        crowded = torch.rand(size, device=self.device, generator=generator) < case["contention"] / 100
        x.masked_fill_(crowded, random.Random(seed).randrange(BINS))
        return x, x.new_empty(BINS, dtype=torch.int64)

    def reference(self, data: Any) -> torch.Tensor:
        return torch.bincount(data[0], minlength=BINS)

    def traffic(self, case: Case) -> tuple[int, int]:
        return case["size"], 8 * BINS


def _cases(*pairs: tuple[int, int]) -> list[Case]:
    return [{"size": size, "contention": contention} for size, contention in pairs]


TASK = Histogram
