"""The sum of two float16 matrices: GPU MODE's `vectoradd_v2`."""

from typing import Any

import torch

from ..task import Case, Task, returning


class VectorAdd(Task):
    name = "vectoradd"
    leaderboard = "vectoradd_v2"
    description = """\
Add two matrices. `custom_kernel((a, b, out))` gets three contiguous float16 tensors of shape (size, size),
for any size from 1 up. `a` and `b` are standard normal, and `out` is uninitialised. It returns `a + b` as
float16, in `out` or a new tensor. Every element must equal the correctly rounded sum."""
    baseline = returning("torch.add(data[0], data[1], out=data[2])")
    baseline_name = "torch.add"
    outputs = (2,)
    tolerance = 0.0  # The leaderboard's 1e-5 is less than one ulp of float16.

    def tests(self) -> list[Case]:
        large = 3001 if self.device.type == "cuda" else 601
        return [{"size": size} for size in (127, 128, 129, 256, 512, 1, large, 3)]

    def benchmarks(self) -> list[Case]:
        sizes = (1024, 2048, 4096, 8192, 16384) if self.device.type == "cuda" else (256, 512)
        return [{"size": size} for size in sizes]

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, ...]:
        generator = torch.Generator(self.device).manual_seed(seed)
        out = torch.empty(case["size"], case["size"], dtype=torch.float16, device=self.device)
        a, b = (torch.empty_like(out).normal_(generator=generator) for _ in range(2))
        return a, b, out

    def reference(self, data: Any) -> torch.Tensor:
        return torch.add(data[0], data[1])

    def traffic(self, case: Case) -> tuple[int, int]:
        return 4 * case["size"] ** 2, 2 * case["size"] ** 2


TASK = VectorAdd
