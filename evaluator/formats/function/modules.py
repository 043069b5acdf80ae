"""Splits a Module into a skeleton, which a worker gets, and its tensors, which are inputs like any other."""

import base64
import importlib
import io
import pickle
from types import FunctionType
from typing import Any

import torch

from ... import attachments
from ...protocol import Json, UsageError
from . import embedding, values
from .arguments import Described
from .portable import BOOKKEEPING, SCALARS, describe, has_hooks, methods_digest, with_tensors

MAX_OUTLINE = 4000
NEEDS_NO_COPY = ("builtins", "collections", "copyreg", "torch")


def to_spec(module: torch.nn.Module) -> tuple[Json, list[Json], list[Any]]:
    """Its part of a task's spec, a spec of each tensor, and the classes and functions that it is made of."""
    held = tensors_of(module)
    pickled, referred = skeleton(module, held)
    torch.save({path: each.detach().cpu() for path, each in held.items()}, file := io.BytesIO())
    spec = {
        "skeleton": pickled,
        "attachments": [attachments.put(file.getvalue())],
        "module": {
            "tree": repr(describe(module)),
            "outline": _outline(module),
            "training": module.training,
            "methods": methods_digest(module),
        },
    }
    definitions = [each for each in referred if each.__module__.partition(".")[0] not in NEEDS_NO_COPY]
    return spec, [_weight(path, each) for path, each in held.items()], definitions


def _weight(path: str, tensor: torch.Tensor) -> Json:
    dtype, layout = str(tensor.dtype).removeprefix("torch."), values.layout_of(tensor)
    described = Described(dtype, list(tensor.shape), {}, layout, tensor.requires_grad)
    return described.to_spec(f"self.{path}") | {
        "path": path,
        "is_parameter": isinstance(tensor, torch.nn.Parameter),
    }


def _outline(module: torch.nn.Module) -> str:
    """Each layer with its plain attributes. `str(module)` lacks many, and may show a tensor's values."""
    lines = []
    for path, part in module.named_modules(prefix="self"):
        shown = (
            f"{name}={value!r:.80}"
            for name, value in vars(part).items()
            if name not in BOOKKEEPING and not name.startswith("_") and _is_setting(value)
        )
        lines.append(f"{path}: {type(part).__name__}({', '.join(shown)})")
    return "\n".join(lines)[:MAX_OUTLINE]


def _is_setting(value: Any) -> bool:
    """A list of floats is more likely to be weights, and a long string to be a path or a key."""
    if isinstance(value, tuple | list):
        return all(type(each) is int for each in value)
    if isinstance(value, str):
        return value.isidentifier() and len(value) <= 20
    return type(value) in (*SCALARS, torch.dtype)


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters, buffers and tensor attributes, by their dotted names."""
    found = {}
    for path, part in module.named_modules(remove_duplicate=False):
        if path and has_hooks(part):
            raise UsageError(f"The submodule {path} has hooks, which a kernel would skip. Remove them first.")
        if "forward" in vars(part) or torch.nn.utils.parametrize.is_parametrized(part):
            raise UsageError(
                f"{path or 'The module'} is compiled or parametrized, or has had its forward replaced. "
                "Give the module as it was before that."
            )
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
                        "it holds a tensor in a list or an object, and not as a buffer"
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
    except Exception as error:  # noqa: BLE001 - any attribute's own code runs
        raise UsageError(
            f"The {type(module).__name__} cannot be copied for the judge: {error}. "
            "Register each tensor as a buffer, and remove the attributes that cannot be pickled."
        ) from None
    return base64.b64encode(file.getvalue()).decode(), list(referred.values())


def rebuild(skeleton: str, embedded_module: str) -> torch.nn.Module:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return getattr(importlib.import_module(embedded_module), name) if name else torch.empty(0)

    module: torch.nn.Module = Unpickler(io.BytesIO(base64.b64decode(skeleton))).load()
    return module
