"""From a function or a Module, and a description of its arguments, to a `Problem`."""

import ast
import hashlib
import importlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from ...protocol import Json, Problem, UsageError
from . import code, embedding, examples, loading, modules, portable, sizes
from .arguments import EXAMPLE, Described, check_dims, parse_args, parse_dims
from .calls import Call, Signature

MAX_EXCERPT = 30_000  # Characters of one file's definitions, in a prompt.


def capture(task: Any, options: Mapping[str, Any]) -> Problem:
    target, name, home = loading.find(task)
    signature = Signature(target.forward if isinstance(target, torch.nn.Module) else target, name)
    spec: Json = {
        "name": name,
        "backward": bool(options.get("backward")),
        "compile": options.get("compile", True),
    }
    spec |= signature.to_spec()
    if embedding.is_module(target):  # First, since it refuses a module that cannot be copied.
        held, weights, definitions = modules.to_spec(target)
        spec |= held
        imported = [(each.__module__, each.__name__) for each in definitions if embedding.is_importable(each)]
        local = {each.__name__: each for each in definitions if not embedding.is_importable(each)}
    else:
        weights, imported, local = [], [(home, name)] if home else [], {} if home else {name: target}
    spec |= _arguments(target, signature, options)
    spec["tensors"] += weights
    if spec["backward"] and not any(each["needs_grad"] for each in spec["tensors"]):
        raise UsageError(
            f"{name} has no floating-point input or parameter to differentiate. Leave --backward out."
        )
    used, files = _code(imported, embedding.embed(local) if local else "")
    spec |= used | {"original": home or used["embedded"]}
    return Problem(name, "function", files, json.loads(json.dumps(spec)))  # As a run stores it.


def _arguments(target: Any, signature: Signature, options: Mapping[str, Any]) -> Json:
    if "examples" in options:
        if options.keys() & {"args", "dim"}:
            raise UsageError(
                "Give either examples, or args with dim. With examples, a dimension varies if it differs "
                "between them, so give one at each end of its range."
            )
        calls = examples.calls(options["examples"], signature)
        call, (described, dims, timed) = calls[0], examples.describe(calls)
        examples.try_calls(target, signature.name, calls)
    elif "args" in options:
        call = signature.bind(*parse_args(options["args"]), "--args")
        described, dims = _described(call), parse_dims([options["dim"]] if "dim" in options else [])
        check_dims(described, dims)
        timed = sizes.timed(dims)
    else:
        raise UsageError(
            f"Describe the arguments of {signature}, {EXAMPLE}. In Python, give examples instead."
        )
    if not described:
        raise UsageError(
            f"{signature.name} is given no tensor, so there is nothing for a kernel to do. "
            f"Write a tensor {EXAMPLE}."
        )
    return {
        "tree": call.tree,
        "scalars": [f"{label} = {value!r}" for label, value in call.scalars.items()],
        "tensors": [each.to_spec(label) for label, each in zip(call.tensors, described, strict=True)],
        "dims": dims,
        "timed": timed,
        "from_examples": "examples" in options,
    }


def _described(call: Call) -> list[Described]:
    for label, tensor in call.tensors.items():
        if not isinstance(tensor, Described):
            raise UsageError(f"The default of {label} is a tensor. Describe that one in --args too.")
    return list(call.tensors.values())


def _code(imported: list[tuple[str, str]], source: str) -> tuple[Json, dict[str, str]]:
    """What these definitions and this embedded source use, and the files that a judge needs for them."""
    name = embedding.PREFIX + hashlib.sha256(source.encode()).hexdigest()[:8] if source else None
    embedded, used = {f"{name}.py": source} if source else {}, code.used_names(imported, source)
    excerpts = embedded | {
        code.path_of(module): code.excerpt(module, names) for module, names in used.items()
    }
    values = [
        (module, name, getattr(importlib.import_module(module), name, ...))
        for module, names in used.items()
        for name in names
    ]
    for module, global_name, value in values:
        if embedding.is_module(value) or (isinstance(value, torch.Tensor) and value.requires_grad):
            raise UsageError(
                f"The code uses the weights in {module}.{global_name}, which a run would not see change. "
                "Pass them as arguments, or make the code a Module that holds them."
            )
    homes = {module for module, _ in imported}
    homes |= {path.rpartition(".")[0] for _, path in code.imports(ast.parse(source), "")}
    spec = {
        "embedded": name,
        "definitions": {
            module: [names, portable.digest(portable.source_of(module), names)]
            for module, names in used.items()
        },
        "excerpts": {file: text[:MAX_EXCERPT] for file, text in excerpts.items()},
        "libraries": sorted(module for module in homes if module and not code.is_own(module)),
        "constants": repr([each for each in values if type(each[2]) in portable.SCALARS]),
    }
    return spec, code.files((module for module, _ in imported), source) | embedded
