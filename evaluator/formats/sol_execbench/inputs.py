"""Draws the inputs of a workload."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from ... import attachments
from ...protocol import Fault, Json
from . import values
from .definition import Operand
from .spec import Spec
from .workloads import Workload

UNIFORM = {"A": (-1, -0.001), "A_log": (-5, -1), "A_cumsum": (-0.1, 0), "g": (-5, 0)}
INTEGERS = {"bool": (0, 2), "binary mask": (0, 2), "int8": (-128, 128), "integer": (-1024, 1024)}
FP4_STEPS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # Halfway between the magnitudes that four bits hold.


class Inputs:
    def __init__(self, spec: Spec, generator: Callable[..., Json] | None, device: torch.device) -> None:
        """`generator` is the definition's `custom_inputs_entrypoint`."""
        self._spec, self._generator, self._device = spec, generator, device
        self._stored = bytearray().join(attachments.path(each).read_bytes() for each in spec.attachments)

    def draw(self, workload: Workload, seed: int, varied: bool = False) -> list[Any]:
        """With `varied`, a norm's weight and bias are not the constants that a kernel could leave out."""
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        custom, found = functools.cache(lambda: self._custom(workload)), list[Any]()
        for name, operand in self._spec.definition.inputs.items():
            source, shape = workload.inputs[name], operand.shape_at(workload.axes)
            if source.type == "scalar":
                found.append(source.value)
            elif source.type == "custom":
                found.append(custom()[name])
            elif source.type == "safetensors":
                found.append(self._load(source.offset, shape, dtype_of(operand)))
            else:
                kind = values.kind(name, operand, shape, self._spec.project)
                tensor = _random(kind, shape, dtype_of(operand), self._device, varied)
                found.append(tensor.item() if operand.shape is None else tensor)
        return found

    def _custom(self, workload: Workload) -> Json:
        assert self._generator
        scalars = {name: each.value for name, each in workload.inputs.items() if each.type == "scalar"}
        made = self._generator(workload.axes | scalars, self._device)
        for name, source in workload.inputs.items():
            if source.type == "custom" and not (isinstance(made, dict) and name in made):
                raise Fault(
                    "infra_error", f"has a custom_inputs_entrypoint that returns no dict with {name!r}"
                )
        moved: Json = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), made)
        return moved

    def _load(self, offset: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=self._device)
        content = torch.frombuffer(self._stored, dtype=torch.uint8, count=size, offset=offset)
        return content.to(self._device, copy=True).view(dtype).reshape(shape)


def dtype_of(operand: Operand) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, operand.torch_dtype)
    return dtype


def _random(
    kind: str, shape: list[int], dtype: torch.dtype, device: torch.device, varied: bool
) -> torch.Tensor:
    if kind in INTEGERS:
        return torch.randint(*INTEGERS[kind], shape, dtype=dtype, device=device)
    tensor = torch.empty(shape, dtype=dtype if dtype.itemsize > 1 else torch.float32, device=device)
    match kind:
        case "norm weight":
            return tensor.uniform_(0.5, 1.5) if varied else tensor.fill_(1)
        case "norm bias":
            return tensor.uniform_(-0.5, 0.5) if varied else tensor.zero_()
        case "causal mask":
            return tensor.fill_(torch.finfo(dtype).min).triu_(1)
        case "cos" | "sin":
            angles = tensor.float().normal_().clamp_(-math.pi, math.pi)
            return (angles.cos() if kind == "cos" else angles.sin()).to(dtype)
        case "positive":
            return tensor.normal_().abs_().add_(0.1)
        case "A" | "A_log" | "g":
            return tensor.uniform_(*UNIFORM[kind])
        case "A_cumsum":
            return tensor.uniform_(*UNIFORM[kind]).cumsum(-1)
        case "probabilities":
            return tensor.float().normal_().softmax(-1).to(dtype)
        case "weight":
            return tensor.normal_().div_(math.sqrt(shape[-1]))
        case "float8":
            return tensor.normal_().clamp_(-2, 2).to(dtype)
        case "float4":
            steps = torch.tensor(FP4_STEPS, device=device)
            codes = (torch.bucketize(tensor.normal_().abs(), steps) + 8 * (tensor < 0)).to(torch.uint8)
            return (codes[..., 0::2] | codes[..., 1::2] << 4).view(dtype)
    return tensor.normal_()
