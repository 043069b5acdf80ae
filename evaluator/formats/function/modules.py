"""Splits a Module into a skeleton, which a worker gets, and its tensors, which are inputs like any other."""

import base64
import importlib
import io
import pickle
from types import FunctionType
from typing import Any

import torch

from ...protocol import UsageError
from . import embedding
from .portable import BOOKKEEPING, has_hooks, with_tensors


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and tensor attributes, by their dotted names."""
    found = {}
    for path, part in module.named_modules(remove_duplicate=False):
        if path and has_hooks(part):
            raise UsageError(f"The submodule {path} has hooks, which a kernel would skip. Remove them first.")
        for name, value in (part._parameters | part._buffers | vars(part)).items():
            if isinstance(value, torch.Tensor):
                found[f"{path}.{name}".removeprefix(".")] = value
    for name, tensor in found.items():
        if (
            type(tensor) not in (torch.Tensor, torch.nn.Parameter)
            or tensor.is_meta
            or tensor.layout != torch.strided
        ):
            raise UsageError(
                f"The module's {name} is not a plain, dense tensor with values. Materialise it first."
            )
    return found


def skeleton(module: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> tuple[str, list[Any]]:
    """The module without the contents of its tensors, and the classes and functions that it refers to."""
    bare, referred, held = with_tensors(module, {}), dict[int, Any](), set(map(id, tensors.values()))
    fresh = vars(torch.nn.Module())
    for part in bare.modules():  # Hooks are the user's own business, and seldom pickle.
        vars(part).update({name: fresh[name] for name in BOOKKEEPING if "hook" in name})

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            if isinstance(value, torch.Tensor):
                if id(value) not in held:
                    raise pickle.PicklingError(
                        "it holds a tensor in a list or an object: register that as a buffer"
                    )
                return ""
            if isinstance(value, type | FunctionType):
                referred[id(value)] = value
                return (
                    None
                    if embedding.is_importable(value) or "." in value.__qualname__.rpartition("<locals>.")[2]
                    else value.__name__
                )
            return None

    try:
        Pickler(file := io.BytesIO()).dump(bare)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"The {type(module).__name__} cannot be copied for the judge: {error}.") from None
    return base64.b64encode(file.getvalue()).decode(), list(referred.values())


def rebuild(skeleton: str, embedded_module: str) -> torch.nn.Module:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return getattr(importlib.import_module(embedded_module), name) if name else torch.empty(0)

    module: torch.nn.Module = Unpickler(io.BytesIO(base64.b64decode(skeleton))).load()
    return module
