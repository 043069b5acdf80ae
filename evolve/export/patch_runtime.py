"""Swaps a model's layers for ones that run kernels, and back. A patch holds a copy of this file."""

import copyreg
import functools
import importlib
import sys
import warnings
import weakref
from collections.abc import Collection
from typing import Any
from unittest.mock import ANY

import torch

from ..capture.bindings import rebind
from ..evaluator.formats.function.portable import (
    describe,
    flatten,
    functions_digest,
    has_layout,
    methods_digest,
)
from .op_guards import Module, Tensors
from .op_runtime import FastOp, _follow, load

REBOUND: dict[Any, Any] = {}  # By original: the function that stands in for it now.
WARNED: set[str] = set()


class LayerOp(FastOp):
    def __init__(
        self, verified: dict[str, Any], kernel_source: str, embedded: tuple[str, str] | None
    ) -> None:
        if embedded:  # Definitions from the user's script, which the kernel may import.
            load(*embedded)
        super().__init__(verified, kernel_source, None)
        self.pattern = self.verified["module"] and _in_any_mode(self.verified["module"])

    def fits(self, layer: torch.nn.Module) -> bool:
        """By what will not change. The model may yet be moved, cast, or put in another mode."""
        verified = self.verified
        if not self.pattern or type(layer).__qualname__ != self.pattern[0] or describe(layer) != self.pattern:
            return False
        shapes = [list(getattr(_follow(layer, path), "shape", ())) for path in verified["weights"]]
        return shapes == [spec[2] for spec in verified["tensors"][len(verified["tensors"]) - len(shapes) :]]

    def takes(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return bool(flatten(self._bind(args, kwargs), []) == self.tree)

    def find_function(self) -> Any:
        """The user's function, if it is as it was verified. A script's is in `__main__` when that runs."""
        home, name = self.verified["function"]["home"], self.verified["name"]
        if self.verified["function"]["is_in_script"]:
            found = getattr(sys.modules.get(home), name, None) or getattr(sys.modules["__main__"], name, None)
        else:
            found = getattr(importlib.import_module(home), name, None)
        found = next((original for original, fast in REBOUND.items() if fast is found), found)
        if found is None or functions_digest([found]) != self.verified["function"]["digest"]:
            warnings.warn(f"{name} is missing or has been edited, so it is not patched.", stacklevel=4)
            return None
        self.original = found
        return found

    def _why_not(self, module: Module, tensors: Tensors, is_compiling: bool) -> str | None:
        """A call of another shape stays out of the op, so that the compiler, or another kernel, gets it."""
        for tensor, (name, _, shape, layout, _) in zip(tensors, self.verified["tensors"], strict=True):
            if is_compiling and not (_has_fixed_sizes(tensor, shape) and has_layout(tensor, layout)):
                return f"{name} has another shape, or other strides"
        return super()._why_not(module, tensors, is_compiling)

    def _load(self, device: torch.device) -> str | None:
        """A kernel that imports an original must not get its own stand-in."""
        rebound = [] if device in self.kernels else list(REBOUND.items())
        for original, fast in rebound:
            rebind(fast, original)
        try:
            return super()._load(device)
        finally:
            for original, fast in rebound:
                rebind(original, fast)


class Patch:
    def __init__(self, layers: dict[str, Any]) -> None:
        self.ops = {name: LayerOp(*each) for name, each in layers.items()}
        # Patching again gives the same classes and functions, so `torch.compile` finds its earlier work.
        self._classes = weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, type | None]]()
        self._functions: dict[Any, Any] = {}

    def apply(self, model: torch.nn.Module, only: Collection[str] | None = None) -> int:
        ops, count = [op for name, op in self.ops.items() if only is None or name in only], 0
        if any(hasattr(layer, "_is_fsdp_managed_module") for layer in _layers_of(model)):
            warnings.warn(
                "The model is sharded, so some layers may not be patched. Patch it first.", stacklevel=3
            )
        for layer in _layers_of(model):
            if "_unpatched" not in vars(type(layer)) and (fit := tuple(op for op in ops if op.fits(layer))):
                classes, key = self._classes.setdefault(layer, {}), (type(layer), fit)
                if fast := classes.get(key) or classes.setdefault(key, _patched_class(layer, fit)):
                    layer.__class__, count = fast, count + 1
        originals = {op: op.find_function() for op in ops if op.verified["function"]}
        for original in dict.fromkeys(originals.values()):
            if original is not None and original not in REBOUND:
                fit = tuple(op for op in originals if originals[op] is original)
                REBOUND[original] = self._functions.setdefault((original, fit), _stand_in(original, fit))
                count += bool(rebind(original, REBOUND[original]))
        return count

    def undo(self, model: torch.nn.Module) -> int:
        count = len(REBOUND)
        for layer in _layers_of(model):
            if type(layer) in self._classes.get(layer, {}).values():
                layer.__class__, count = vars(type(layer))["_unpatched"], count + 1
            elif (last := type(layer).__bases__[-1]) in self._classes.get(layer, {}).values():
                # `fully_shard` has given it a subclass, which is this layer's alone.
                type(layer).__bases__ = (*type(layer).__bases__[:-1], vars(last)["_unpatched"])
                count += 1
        while REBOUND:
            original, fast = REBOUND.popitem()
            rebind(fast, original)
        return count


def _layers_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Give the model, which is a torch.nn.Module, and not a {type(model).__name__}.")
    return list(model.modules())


def _patched_class(layer: torch.nn.Module, ops: tuple[LayerOp, ...]) -> type | None:
    """A subclass of the same name, for this one layer. Kernels get a twin that still has the old class."""
    kind, digest = type(layer), methods_digest(layer)
    if not (ops := tuple(op for op in ops if op.verified["methods"] == digest)):
        warnings.warn(f"The code of {kind.__name__} has been edited, so it is not patched.", stacklevel=4)
        return None
    twin, original = object.__new__(kind), kind.forward
    object.__setattr__(twin, "__dict__", vars(layer))
    enrolled = tuple((op, op.enrol(twin)) for op in ops)

    @functools.wraps(original)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or vars(self) is vars(twin):  # A replica has weights of its own.
            for op, handle in enrolled:
                if (result := op.attempt(twin, handle, args, kwargs)) is not None:
                    return result
        if torch.compiler.is_compiling() and not any(op.takes(args, kwargs) for op in ops):
            _warn_of_other_arguments(kind.__name__)
        return original(self, *args, **kwargs)

    def as_unpatched(self: torch.nn.Module, protocol: int) -> Any:
        """A copy or a pickle is of the plain layer, and so loads without the patch."""
        return copyreg._reconstructor, (kind, object, None), self.__getstate__()  # type: ignore[attr-defined]

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "_unpatched": kind}
    return type(kind.__name__, (kind,), names | {"forward": forward, "__reduce_ex__": as_unpatched})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_other_arguments(name: str) -> bool:
    """The compiler runs this as it traces. A model may give a layer other arguments when it is compiled."""
    if name not in WARNED:
        WARNED.add(name)
        warnings.warn(
            f"Under torch.compile, {name} is given other arguments than its kernel was verified for, such as "
            "a mask or a cache, so the original runs. Try the patched model without torch.compile.",
            stacklevel=1,
        )
    return True


def _stand_in(original: Any, ops: tuple[LayerOp, ...]) -> Any:
    @functools.wraps(original, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        for op in ops:
            if (result := op.attempt(None, 0, args, kwargs)) is not None:
                return result
        return original(*args, **kwargs)

    fast.__name__, vars(fast)["_unpatched"] = ops[0].verified["name"], original
    return fast


def _in_any_mode(described: Any) -> Any:
    name, _, weights, attributes, children = described
    return name, ANY, weights, attributes, tuple((key, ANY, _in_any_mode(each)) for key, _, each in children)


def _has_fixed_sizes(tensor: torch.Tensor, shape: list[Any]) -> bool:
    if tensor.dim() != len(shape):
        return False
    return all(tensor.shape[axis] == size for axis, size in enumerate(shape) if isinstance(size, int))
