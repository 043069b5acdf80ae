"""A KernelBench problem's inputs, and variations of them. Its own are in [0, 1), where a ReLU does nothing.

For signed inputs, the random draws inside `get_inputs` are replaced, and not its results. So whatever it
builds from them is still symmetric, triangular, a mask or a distribution.
"""

import contextlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from . import models

DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)


@dataclass(frozen=True)
class Variation:
    scale: float = 1.0  # For every floating-point input.
    deviation: float | None = None  # Of the signed normal values that replace the draws.
    draws: frozenset[int] | None = None  # Which draws to replace, by their order. None is all of them.


class Redraw(TorchFunctionMode):
    def __init__(self, variation: Variation) -> None:
        super().__init__()
        self.variation, self.count = variation, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, variation = func(*args, **kwargs or {}), self.variation
        if func in DRAWS and result.numel() > 1:  # A single number is a scale.
            if variation.deviation and (variation.draws is None or self.count in variation.draws):
                result.detach().normal_(0, variation.deviation)
            self.count += 1
        return result


class Inputs:
    def __init__(self, problem: ModuleType, device: torch.device) -> None:
        self._get_inputs, self._device = problem.get_inputs, device
        self.draws = 0  # How many random tensors `get_inputs` draws.
        self.all_floats = False  # Cast every input as KernelBench does, since the model cannot run otherwise.

    def generate(self, seed: int, variation: Variation, setup: models.Setup) -> list[Any]:
        data = self._draw(seed, variation)
        if variation.deviation and any(
            map(_is_index, data)
        ):  # One made from a signed draw may be out of range.
            own = self._draw(seed, Variation())
            data = [index if _is_index(index) else value for value, index in zip(data, own, strict=True)]

        def finish(tensor: torch.Tensor) -> torch.Tensor:
            if variation.scale != 1 and tensor.is_floating_point():
                tensor = (
                    (tensor.float() if tensor.itemsize == 1 else tensor).mul(variation.scale).to(tensor.dtype)
                )
            return setup.cast(tensor, always=self.all_floats)

        return [*tree_map_only(torch.Tensor, finish, data), *[seed] * setup.is_random]

    def _draw(self, seed: int, variation: Variation) -> list[Any]:
        if self._device.type != "cpu":  # This is far quicker, but the file was written to draw on the CPU.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return self._draw_on(self._device, seed, variation)
        return self._draw_on(torch.device("cpu"), seed, variation)

    def _draw_on(self, device: torch.device, seed: int, variation: Variation) -> list[Any]:
        models.seed(seed)
        with device, Redraw(variation) as redraw:
            data = self._get_inputs()
        if not isinstance(data, list | tuple):
            raise TypeError(
                f"get_inputs() returns a {type(data).__name__}, and not a list of forward's arguments"
            )
        self.draws = redraw.count
        return list(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(self._device), data))


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)
