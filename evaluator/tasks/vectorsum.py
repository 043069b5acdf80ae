"""The sum of a float32 vector: GPU MODE's `vectorsum_v2`."""

import functools
import random
import secrets
from typing import Any

import torch

from ..task import Case, Task, returning

RTOL, ATOL = 1e-5, 1e-8
CHUNK = 1 << 16


class VectorSum(Task):
    name = "vectorsum"
    leaderboard = "vectorsum_v2"
    description = """\
Sum a vector. `custom_kernel((x, out))` gets `x`, a contiguous float32 tensor of any length from 1 up, and
`out`, an uninitialised float32 tensor of shape (1,) that it may use. It returns the sum as a float32 tensor
of shape () on the same device. The data is `randn * scale + offset`, with scale in 0.1 to 10 and offset
within 100 of zero. The result must be within a relative 1e-5 of `x.double().sum()`, on every seed, and every
element must be counted exactly once."""
    baseline = returning("torch.sum(data[0])")
    baseline_name = "torch.sum"
    outputs = (1,)

    def tests(self) -> list[Case]:
        ranked = self.benchmarks()[-1]["size"]
        official = [{"size": size} for size in (1023, 1024, 1025, 2048, 4096)]
        # Alternating large and small sizes exposes a stale counter from the previous call.
        large, middle = (ranked + 4099, 19_660_807) if self.device.type == "cuda" else (1_000_003, 300_007)
        exact = [{"size": size, "data": "integers"} for size in (large, 3, middle, ranked, 70_001, 1025)]
        return [*official, {"size": 1}, {"size": 2}, *exact]

    def benchmarks(self) -> list[Case]:
        return [{"size": 1_638_400 << step} for step in range(6 if self.device.type == "cuda" else 3)]

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        draw = random.Random(seed)
        x = self._noise(case["size"], draw)
        if case.get("data") == "integers":
            # Small and never zero: float32 adds them exactly in any order, and each one shows in the sum.
            x = x.mul(8).floor_().mul_(2).add_(1)
        else:
            x = torch.add(torch.tensor(draw.uniform(-100, 100)), x, alpha=draw.uniform(0.1, 10))
        return x, torch.empty(1, device=self.device)

    def _noise(self, size: int, draw: random.Random) -> torch.Tensor:
        if self.device.type == "cuda" or size > self.benchmarks()[-1]["size"]:
            generator = torch.Generator(self.device).manual_seed(draw.getrandbits(63))
            return torch.randn(size, device=self.device, generator=generator)
        start = draw.randrange(len(self._pool) - size)
        return self._pool[start : start + size]

    @functools.cached_property
    def _pool(self) -> torch.Tensor:
        """CPU inputs are slices of this, since generating noise takes 30 times as long as summing it."""
        generator = torch.Generator().manual_seed(secrets.randbits(63))
        return torch.randn(2 * self.benchmarks()[-1]["size"], generator=generator)

    def reference(self, data: Any) -> torch.Tensor:
        parts = data[0].split(CHUNK) if self.device.type == "cpu" else data[:1]  # Chunks stay in cache.
        return torch.stack([part.sum(dtype=torch.float64) for part in parts]).sum().float()

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        got, wanted = output.item(), expected.item()
        error = abs(got - wanted)
        if case.get("data") == "integers":
            return None if error < 0.5 else f"got {got}, expected exactly {wanted}: each element counts once"
        if error <= ATOL + RTOL * abs(wanted):
            return None
        # When the terms nearly cancel, no float32 sum meets a tolerance relative to the result.
        if error <= 16 * torch.finfo(torch.float32).eps * data[0].norm().item():
            return None
        return f"got {got:.9g}, expected {wanted:.9g} within a relative {RTOL:g}"

    def traffic(self, case: Case) -> tuple[int, int]:
        return 4 * case["size"], 4


TASK = VectorSum
