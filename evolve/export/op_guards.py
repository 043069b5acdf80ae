"""Whether a call is one that a kernel was verified for. An exported op holds a copy of this file."""

import contextlib
import importlib
import math
import types
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..evaluator.formats.function.portable import (
    SHARDING,
    describe,
    digest,
    has_layout,
    shape_at,
    source_of,
    table_of,
)

Tensors = Sequence[torch.Tensor]
Module = torch.nn.Module | None
MOST_KEYS = 10_000
PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
LEAVES = frozenset([type(None), bool, int, float, str, torch.dtype])


class _AnyTensor:
    def __eq__(self, other: object) -> bool:
        return isinstance(other, torch.Tensor)


class Snapshot:
    """Tells in one comparison that a module is as it was, since `describe` is too slow for every call."""

    def __init__(self, module: torch.nn.Module, weights: Sequence[Sequence[str]] = ()) -> None:
        self.slots = [(table_of(module.get_submodule(".".join(path)), name), name) for *path, name in weights]
        self.live: list[Any] = [vars(module)]
        self.copies: list[Any] = []
        seen = {id(module)}
        for container in self.live:  # It grows as it is read.
            self.copies.append(kept := list(container) if isinstance(container, list) else dict(container))
            for key, value in enumerate(container) if isinstance(container, list) else container.items():
                if isinstance(value, torch.Tensor):
                    kept[key] = _AnyTensor()
                if not str(key).startswith(SHARDING):
                    self.live += _containers(value, seen)

    def holds(self) -> bool:
        try:
            return self.copies == self.live
        except (RuntimeError, ValueError):  # An array has taken the place of another value.
            return False


def _containers(value: Any, seen: set[int]) -> list[Any]:
    """The dicts and lists in which a value keeps what can change."""
    if isinstance(value, tuple):
        return [each for item in value for each in _containers(item, seen)]
    is_opaque = isinstance(value, torch.Tensor | types.ModuleType) or callable(value)
    if id(value) in seen or (is_opaque and not isinstance(value, torch.nn.Module)):
        return []
    seen.add(id(value))
    fields = getattr(value, "__dict__", None)
    return [each for each in (value, fields) if isinstance(each, dict | list)]


class Guards:
    """Each `of_` method returns why the kernel cannot run, or None."""

    def __init__(self, verified: dict[str, Any]) -> None:
        self.verified, self.decisions = verified, dict[Any, str | None]()
        self.attributes = list(_numbers(verified["module"])) if verified["module"] else []
        self.layers = [path[:-1] for path, _ in self.attributes if path[1:] and path[-1] == "training"]
        self.snapshots = weakref.WeakKeyDictionary[torch.nn.Module, Snapshot]()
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

    def key(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """All that the path of an ordinary call depends on. Two calls with one key take the same path."""
        if torch._C._is_any_autocast_enabled() or torch._C._len_torch_dispatch_stack() or _is_transformed():
            return None
        for names, name, value in self.constants:
            if names.get(name) != value:
                return None
        key: list[Any] = [torch.is_grad_enabled(), len(args), *kwargs]
        values = [*args, *kwargs.values()]
        if module is not None:
            if not ((snapshot := self.snapshots.get(module)) and snapshot.holds()):
                return None
            for table, name in snapshot.slots:
                values.append(table[name])
        for t in values:  # It grows as it is read.
            if (kind := type(t)) in LEAVES:
                key += kind, t
            elif kind in PLAIN_TENSORS and t.layout is torch.strided and not t.is_nested:
                key += t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.requires_grad, t.is_conj()
                key.append(t.is_cuda and torch._C._cuda_getDevice())
            elif kind is tuple or kind is list:
                key += kind, len(t)
                values += t
            else:
                return None
        return tuple(key)

    def of_values(self, module: Module, tensors: Tensors) -> str | None:
        if module is not None and not ((snapshot := self.snapshots.get(module)) and snapshot.holds()):
            if describe(module) != self.verified["module"]:
                return "the module's layers, attributes, hooks or training mode differ"
            self.snapshots[module] = Snapshot(module, self.verified["weights"])
        for names, name, value in self.constants:
            if names.get(name) != value:
                return f"the constant {name} has another value"
        if _is_transformed():
            return "a torch.func transform, forward-mode AD or the JIT tracer is active"
        try:
            key = tuple(
                [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16, t.is_conj()) for t in tensors]
            )
        except RuntimeError:
            return "a tensor is sparse, nested or has no memory"
        if (reason := self.decisions.get(key, "")) == "":
            if len(self.decisions) > MOST_KEYS:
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


def _numbers(described: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The flags and numbers of a module and its layers, by their paths."""
    _, training, _, attributes, children = described
    for name, value in (("training", training), *attributes):
        if isinstance(value, int | float):
            yield (*path, name), value
    for name, _, child in children:
        yield from _numbers(child, (*path, name))


def _is_transformed() -> bool:
    is_traced = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return is_traced or torch.autograd.forward_ad._current_level >= 0


def _is_as(module: str, names: list[str], expected: str) -> bool:
    try:
        return digest(source_of(module), names) == expected
    except (ImportError, OSError, SyntaxError):
        return False


def is_on_side_stream() -> bool:
    """This is also so during a capture."""
    return bool(torch.cuda.current_stream() != torch.cuda.default_stream())


def matmul_flags() -> tuple[str, bool, bool] | None:
    cudnn = torch.backends.cudnn
    try:
        return torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark
    except RuntimeError:  # They were set through `fp32_precision`.
        return None


@contextlib.contextmanager
def flags_set_to(flags: tuple[str, bool, bool] | None) -> Iterator[None]:
    """A solution may set these for the whole process, which would change the caller's other results."""

    def change(wanted: tuple[str, bool, bool] | None) -> None:
        if wanted and wanted != matmul_flags():
            torch.set_float32_matmul_precision(wanted[0])
            torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = wanted[1:]

    before = matmul_flags()
    change(flags)
    try:
        yield
    finally:
        change(before)
