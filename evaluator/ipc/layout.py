"""Nested tensors and plain values, as JSON that says where in a buffer each tensor lies."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import empty  # Bound before a candidate could replace it.

from ..protocol import Fault, Json

ALIGNMENT = 512
GUARD_BYTES = 4096
POISON = 0xFF  # NaN in every float format, and -1 as an integer.
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@dataclass
class Layout:
    """Gives each tensor of a value a place, from `end` on, with a guard band after it."""

    device: torch.device
    end: int = 0
    compact: bool = True  # Close the gaps in a strided view. An input keeps its strides.
    placed: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # An offset, and the bytes for it.
    with_gaps: list[tuple[Json, torch.Tensor]] = field(default_factory=list)  # A place, and the view for it.

    def add(self, value: Any) -> Any:
        kind = type(value)  # Exactly: a subclass could put off its work until someone looks at it.
        if value is None or kind in (bool, int, float, str):
            return value
        if kind in (torch.Tensor, torch.nn.Parameter):
            return self._add_tensor(value)
        if kind is torch.dtype:
            return {"dtype": str(value)}
        if isinstance(value, tuple):  # Named ones too, as torch's own functions return.
            return {"tuple": [self.add(item) for item in tuple.__iter__(value)]}
        if kind is list:
            return [self.add(item) for item in value]
        if kind in (dict, OrderedDict):
            return {"dict": [[self.add(key), self.add(item)] for key, item in kind.items(value)]}
        if isinstance(value, torch.Tensor):
            raise Fault("rejected", f"returned a {kind.__name__}, a tensor subclass; return a plain tensor")
        allowed = "return a torch.Tensor, or tuples, lists and dicts of tensors and plain values"
        raise Fault("wrong", f"returned a {kind.__module__}.{kind.__name__}; {allowed}")

    def _add_tensor(self, tensor: torch.Tensor) -> Any:
        grad = not self.compact and tensor.requires_grad
        tensor = torch.Tensor.detach(tensor)  # A new object, without methods that were set on the old one.
        if tensor.device.type != self.device.type or tensor.layout != torch.strided:
            found = f"a {tensor.layout} tensor on device {tensor.device}"
            raise Fault("wrong", f"returned {found}; return a dense one on {self.device.type}")
        tensor = torch.Tensor.resolve_neg(torch.Tensor.resolve_conj(tensor))
        place: Json = {"dtype": str(tensor.dtype), "shape": tensor.shape, "stride": tensor.stride()}
        place |= {"at": self.end, "grad": grad}
        size = _span(tensor.shape, tensor.stride()) * tensor.itemsize
        if self.compact and size > tensor.nbytes:
            place["stride"], size = empty(tensor.shape, device="meta").stride(), tensor.nbytes
            self.with_gaps.append((place, tensor))
        else:
            start = int(tensor.storage_offset()) * tensor.itemsize
            self.placed.append((self.end, _view(tensor.untyped_storage(), torch.uint8, start, size)))
        self.end += -(-size // ALIGNMENT) * ALIGNMENT + GUARD_BYTES
        return place


def build(tree: Any, buffer: torch.Tensor, copy: bool = False) -> Any:
    """The value that `Layout.add` described, with its tensors in `buffer`, or copied out of it."""
    if isinstance(tree, list):
        return [build(item, buffer, copy) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "tuple" in tree:
        return tuple(build(item, buffer, copy) for item in tree["tuple"])
    if "dict" in tree:
        return {build(key, buffer, copy): build(item, buffer, copy) for key, item in tree["dict"]}
    if "at" not in tree:
        return DTYPES[tree["dtype"]]
    dtype, shape, stride = DTYPES[tree["dtype"]], tree["shape"], tree["stride"]
    start, size = tree["at"], _span(shape, stride)
    if not 0 <= start <= start + size * dtype.itemsize <= len(buffer):
        raise ValueError("a tensor outside the buffer")
    start += int(buffer.storage_offset())
    storage = buffer.untyped_storage()[
        start : start + size * dtype.itemsize
    ]  # So it looks freshly allocated.
    tensor = _view(storage, dtype, 0, size).as_strided(shape, stride)
    tensor = tensor.clone() if copy else tensor
    return tensor.requires_grad_() if tree.get("grad") else tensor


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two runs of bytes are equal. Eight at a time where that is possible, which is far faster."""
    split = 0 if int(a.storage_offset()) % 8 or int(b.storage_offset()) % 8 else len(b) // 8 * 8
    words = not split or torch.equal(a[:split].view(torch.int64), b[:split].view(torch.int64))
    return words and (split == len(b) or torch.equal(a[split:], b[split:]))


def _span(shape: Any, stride: Any) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))


def _view(storage: Any, dtype: torch.dtype, start: int, size: int) -> torch.Tensor:
    return empty(0, dtype=dtype, device=storage.device).set_(storage, start, (size,), (1,))
