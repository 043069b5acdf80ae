"""Whether a call is one that a kernel was verified for. An exported op holds a copy of this file."""

import importlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..evaluator.formats.function.portable import describe, digest, has_layout, shape_at, source_of

Tensors = Sequence[torch.Tensor]
Module = torch.nn.Module | None


class Guards:
    """Each method returns why the kernel cannot run, or None."""

    def __init__(self, verified: dict[str, Any]) -> None:
        self.verified, self.decisions = verified, dict[Any, str | None]()
        self.constants = [
            (vars(importlib.import_module(m)), name, value) for m, name, value in verified["constants"]
        ]
        self.edited = next(
            (m for m, (names, was) in verified["definitions"].items() if not _is_as(m, names, was)), None
        )
        if self.edited:
            warnings.warn(
                f"{self.edited} has been edited, so {verified['name']} runs the original.", stacklevel=4
            )

    def of_values(self, module: Module, tensors: Tensors) -> str | None:
        if module is not None and describe(module) != self.verified["module"]:
            return "the module's layers, attributes, hooks or training mode differ"
        for names, name, value in self.constants:
            if names.get(name) != value:
                return f"the constant {name} has another value"
        if (
            torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or torch._C._is_tracing()
        ):
            return "a torch.func transform, forward-mode AD or the JIT tracer is active"
        try:
            key = tuple(
                [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.is_conj()) for t in tensors]
            )
        except RuntimeError:
            return "a tensor is sparse, nested or has no memory"
        if (reason := self.decisions.get(key, "")) == "":
            if len(self.decisions) > 10_000:
                self.decisions.clear()
            reason = self.decisions[key] = self._of_tensors(tensors)
        if reason:
            return reason
        if tensors[0].is_cuda and tensors[0].get_device() != torch._C._cuda_getDevice():
            return "the tensors are not on the current GPU"
        if self.verified["written"] and len({t.untyped_storage().data_ptr() for t in tensors}) < len(tensors):
            return "it writes in place, and two of its tensors share memory"
        return None

    def _of_tensors(self, tensors: Tensors) -> str | None:
        verified, device, sizes = self.verified, tensors[0].device, dict[str, int]()
        found = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
        if found != verified["device"] or any(tensor.device != device for tensor in tensors):
            return f"the tensors are not all on one {verified['device']}"
        for tensor, (name, dtype, shape, layout, _) in zip(tensors, verified["tensors"], strict=True):
            if tensor.dtype != getattr(torch, dtype) or tensor.dim() != len(shape) or tensor.is_conj():
                return f"{name} is not a {dtype} tensor with {len(shape)} dimensions"
            for size, wanted in zip(tensor.shape, shape, strict=True):
                if not isinstance(wanted, int):
                    sizes.setdefault(wanted[0], (size - wanted[2]) // wanted[1])
            if tuple(tensor.shape) != shape_at(shape, sizes):
                return f"{name} has the shape {tuple(tensor.shape)}"
            if not has_layout(tensor, layout) or tensor.data_ptr() % 16:
                return f"{name} has other strides, or is not aligned to 16 bytes"
        return self._of_sizes(sizes)

    def _of_sizes(self, sizes: dict[str, int]) -> str | None:
        ranges, timed = self.verified["ranges"], self.verified["timed"]
        alike = [
            each
            for each in timed
            if all(each[0][name] == sizes[name] for name in sizes.keys() - ranges.keys())
        ]
        if not alike or not all(low <= sizes[name] <= high for name, (low, high) in ranges.items()):
            return f"it was not verified at {sizes}"
        _, gains = min(
            alike, key=lambda each: sum(abs(math.log(sizes[name] / each[0][name])) for name in ranges)
        )
        return None if gains else f"the original is faster near {sizes}"


def _is_as(module: str, names: list[str], expected: str) -> bool:
    try:
        return digest(source_of(module), names) == expected
    except (ImportError, OSError, SyntaxError):
        return False
