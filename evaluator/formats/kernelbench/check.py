"""How close an output must be. On the problem's own inputs, KernelBench's tolerance is the limit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...closeness import difference, is_inexact, pairs, spread

LAW = {"fp32": 1e-4, "tf32": 1e-3, "fp16": 1e-2, "bf16": 1e-2}  # Both relative and absolute.
SPREAD_SHARE = 0.01  # So that zeros do not pass for a small output, such as a softmax's.
VARIED = 0.02  # Wide enough for TF32 products of signed values, whose sums cancel.
Tolerance = Callable[[str, torch.Tensor], tuple[float, float]]  # For a place and its tensor: rtol and atol.


class Check:
    def __init__(self, precision: str, has_half_floats: bool, sample: Any) -> None:
        """`sample` is an output of the reference on the problem's own inputs."""
        self.law = LAW["bf16" if has_half_floats else precision]
        floors = [self._own(leaf, 0)[1] for _, leaf, _ in pairs(sample, sample) if is_inexact(leaf)]
        self._floor = min(floors, default=0.0)  # A variation may give nothing but zeros, or values near them.

    def mismatch(self, output: Any, expected: Any, is_varied: bool, noise: Mapping[str, float]) -> str | None:
        """`noise` has what the reference's own rounding allows, by place."""
        rule = self._varied if is_varied else self._own
        return _first_difference(
            output, expected, lambda place, wanted: rule(wanted, noise.get(place, 0)), is_varied
        )

    def harness_mismatch(self, output: Any, expected: Any, is_varied: bool) -> str | None:
        """By KernelBench's tolerance alone, which no rounding error of the reference's widens."""
        return _first_difference(output, expected, lambda _, wanted: self._harness(wanted), is_varied)

    def _harness(self, wanted: torch.Tensor) -> tuple[float, float]:
        law = LAW["bf16"] if wanted.itemsize < 4 else self.law
        inside = 0.999 * law / (1 + law)  # KernelBench's bound is relative to the solution's output.
        return inside, inside

    def _own(self, wanted: torch.Tensor, noise: float) -> tuple[float, float]:
        rtol, atol = self._harness(wanted)
        return rtol, min(atol, max(SPREAD_SHARE * spread(wanted), noise))

    def _varied(self, wanted: torch.Tensor, noise: float) -> tuple[float, float]:
        return VARIED, max(VARIED * spread(wanted), noise, self._floor)


def _first_difference(output: Any, expected: Any, tolerance: Tolerance, finite_only: bool) -> str | None:
    for place, got, wanted in pairs(output, expected):
        rtol, atol = tolerance(place, wanted) if is_inexact(wanted) else (0.0, 0.0)
        if wrong := difference(got, wanted, rtol, atol, finite_only=finite_only):
            return f"in output{place}, {wrong}" if place else wrong
    return None
