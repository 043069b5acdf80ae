"""A float32 RGB image converted to grayscale: GPU MODE's `grayscale_v2`."""

from typing import Any

import torch

from ..task import Case, Task

WEIGHTS = (0.2989, 0.5870, 0.1140)
ROWS = 1024  # The reference converts this many at a time, to avoid a copy of the whole image.


class Grayscale(Task):
    name = "grayscale"
    leaderboard = "grayscale_v2"
    description = """\
Turn an RGB image gray. `custom_kernel((image, out))` gets `image`, a contiguous float32 tensor of shape
(size, size, 3) that is uniform in 0 to 1, and `out`, an uninitialised float32 tensor of shape (size, size).
The size is even. It returns `0.2989 R + 0.5870 G + 0.1140 B` as float32, in `out` or a new tensor. Every
element must be within `1e-4 + 1e-4 * |expected|`."""
    baseline = f"""\
import functools

import torch


@functools.cache
def weights(device):
    return torch.tensor({WEIGHTS}, device=device)


def custom_kernel(data):
    image, out = data
    return torch.sum(image * weights(image.device), dim=-1, out=out)
"""
    baseline_name = "torch.sum(image * weights)"
    outputs = (1,)
    tolerance = 1e-4

    def tests(self) -> list[Case]:
        large = 3002 if self.device.type == "cuda" else 602
        return [{"size": size} for size in (128, 256, 512, 2, large, 126)]

    def benchmarks(self) -> list[Case]:
        sizes = (512, 1024, 2048, 4096, 8192, 16384) if self.device.type == "cuda" else (256, 512)
        return [{"size": size} for size in sizes]

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator, size = torch.Generator(self.device).manual_seed(seed), case["size"]
        image = torch.rand(size, size, 3, device=self.device, generator=generator)
        return image, image.new_empty(size, size)

    def reference(self, data: Any) -> torch.Tensor:
        image: torch.Tensor = data[0]
        weights, gray = image.new_tensor(WEIGHTS), image.new_empty(image.shape[:2])
        for rows, into in zip(image.split(ROWS), gray.split(ROWS), strict=True):
            torch.sum(rows * weights, dim=-1, out=into)
        return gray

    def traffic(self, case: Case) -> tuple[int, int]:
        return 12 * case["size"] ** 2, 4 * case["size"] ** 2


TASK = Grayscale
