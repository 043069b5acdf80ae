"""A float32 convolution with large filters: GPU MODE's `conv2d_v2`."""

from typing import Any

import torch

from ..task import Case, Task

FLOAT32: dict[str, Any] = {"enabled": True, "deterministic": True, "allow_tf32": False}
# The leaderboard's `DeterministicContext` turns TF32 off, and a submission may rely on that.
UTILS_MODULE = f"""\
import torch


def DeterministicContext():
    return torch.backends.cudnn.flags(**{FLOAT32})
"""


class Conv2d(Task):
    name = "conv2d"
    leaderboard = "conv2d_v2"
    description = """\
Convolve, with no padding and a stride of 1. `custom_kernel((x, weights, out))` gets contiguous float32
tensors: `x` of shape (batch, channels, size, size) and `weights` of shape (channels, channels, kernelsize,
kernelsize), both standard normal, and an uninitialised `out` of the result's shape. All but the batch are
even. It returns what `torch.nn.functional.conv2d(x, weights)` does with TF32 off, in `out` or a new tensor.
Every element must be within `1e-3 + 1e-3 * |expected|` of that float32 result. At the largest sizes, cuDNN's
own rounding error is greater than this where the result is near zero, so there even the exact answer fails:
such elements must be added up in cuDNN's order. torch allows TF32 in convolutions unless told otherwise."""
    baseline = """\
import torch

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def custom_kernel(data):
    return torch.nn.functional.conv2d(data[0], data[1])
"""
    baseline_name = "F.conv2d"
    outputs = (2,)
    tolerance = 1e-3
    timeout = 60.0

    def tests(self) -> list[Case]:
        # These sums are so short that any order of addition passes.
        small = _cases((32, 4, 16, 1), (32, 4, 16, 2), (6, 6, 2, 1), (38, 2, 6, 3))
        if self.device.type != "cuda":
            return small
        return small + _cases((64, 4, 32, 1), (64, 8, 32, 2), (128, 8, 64, 1), (172, 32, 2, 3))

    def benchmarks(self) -> list[Case]:
        if self.device.type != "cuda":
            return _cases((32, 8, 16, 2), (64, 16, 8, 1))
        return _cases((128, 8, 64, 4), (128, 16, 64, 4), (256, 16, 128, 2), (256, 32, 128, 1))

    def generate(self, case: Case, seed: int) -> tuple[torch.Tensor, ...]:
        generator = torch.Generator(self.device).manual_seed(seed)
        size, taps, channels, batch = case["size"], case["kernelsize"], case["channels"], case["batch"]
        x = torch.randn(batch, channels, size, size, device=self.device, generator=generator)
        weights = torch.randn(channels, channels, taps, taps, device=self.device, generator=generator)
        return x, weights, x.new_empty(batch, channels, size - taps + 1, size - taps + 1)

    def reference(self, data: Any) -> torch.Tensor:
        with torch.backends.cudnn.flags(**FLOAT32):
            return torch.nn.functional.conv2d(data[0], data[1])

    def files(self) -> dict[str, str]:
        return super().files() | {"utils.py": UTILS_MODULE}


def _cases(*shapes: tuple[int, int, int, int]) -> list[Case]:
    return [dict(zip(("size", "kernelsize", "channels", "batch"), shape, strict=True)) for shape in shapes]


TASK = Conv2d
