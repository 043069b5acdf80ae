"""From a function or a Module, and a description of its arguments, to a `Problem`."""

import copy
import hashlib
import importlib
import inspect
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ... import attachments
from ...protocol import Json, Problem, UsageError
from . import code, embedding, examples, modules, portable, sizes
from .arguments import EXAMPLE, Described, parse_args, parse_dims

MAX_EXCERPT = 30_000  # Characters of one file's definitions, in a prompt.
Call = tuple[tuple[Any, ...], Json]


def capture(task: Any, options: Mapping[str, Any]) -> Problem:
    target, home, name = code.load(task) if isinstance(task, str) else (task, None, None)
    is_module = isinstance(target, torch.nn.Module)
    if not is_module and (isinstance(target, type) or not callable(target) or inspect.ismethod(target)):
        found = "a class" if isinstance(target, type) else f"a {type(target).__name__}"
        raise UsageError(f"{name or 'The task'} is {found}. Give a function, or an instance of a Module.")
    name = name or (type(target).__name__ if is_module else getattr(target, "__name__", ""))
    signature = _signature(target.forward if is_module else target, name)
    spec: Json = {
        "name": name,
        "backward": bool(options.get("backward")),
        "compile": options.get("compile", True),
    }
    spec |= _arguments(target, name, signature, options) | {"parameters": _parameters(signature)}
    defaults = {
        each.name: each.default for each in signature.parameters.values() if each.default is not each.empty
    }
    spec["defaults"] = {
        name: repr(portable.flatten(value, []))
        for name, value in defaults.items()
        if embedding.is_literal(value)
    }
    roots = _add_module(spec, target) if is_module else [target] * (home is None)
    files = _add_code(spec, roots, [(home, name)] if home and not is_module else [])
    spec["original"] = home or (
        spec["embedded"] if not embedding.is_importable(target) else target.__module__
    )
    if spec["backward"] and not any(each["needs_grad"] for each in spec["tensors"]):
        raise UsageError(
            f"{name} has no floating-point input or parameter to differentiate. Leave --backward out."
        )
    return Problem(name, "function", files, json.loads(json.dumps(spec)))  # As a run stores it.


def _signature(function: Callable[..., Any], name: str) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        raise UsageError(
            f"{name} is built in, and has no signature. Wrap it in a function of your own."
        ) from None


def _parameters(signature: inspect.Signature) -> list[list[Any]]:
    """Each one's name, kind and default as source. A default is None here unless it is a literal."""
    return [
        [
            each.name,
            each.kind.name,
            None
            if each.default is each.empty
            else embedding.literal(each.default if embedding.is_literal(each.default) else None),
        ]
        for each in signature.parameters.values()
    ]


def _arguments(target: Any, name: str, signature: inspect.Signature, options: Mapping[str, Any]) -> Json:
    if ("args" in options) == ("examples" in options) or ("dim" in options and "examples" in options):
        raise UsageError(
            f"Describe the arguments of {name}{signature}, {EXAMPLE}. In Python, give examples instead."
        )
    if "args" in options:
        call = _bind(name, signature, *parse_args(options["args"]), "--args")
        described = [leaf for _, leaf in _leaves(signature, call) if isinstance(leaf, Described)]
        dims = parse_dims([options["dim"]] if "dim" in options else [])
        _check_dims(described, dims)
        call, timed = tree_map_only(Described, lambda _: torch.empty(0), call), sizes.timed(dims)
        tree, names = _tree(signature, call)
    else:
        calls = [
            _bind(name, signature, *each, "an example")
            for each in examples.calls(options["examples"], signature)
        ]
        tree, names = _tree(signature, calls[0])
        if any(_tree(signature, call)[0] != tree for call in calls):
            raise UsageError(
                "The examples differ in more than their tensors' sizes. Optimize each kind of call apart."
            )
        rows = [
            [leaf for _, leaf in _leaves(signature, call) if isinstance(leaf, torch.Tensor)] for call in calls
        ]
        described, dims, timed = examples.describe(
            names, [list(column) for column in zip(*rows, strict=True)]
        )
        _try(target, name, calls)
    if not described:
        raise UsageError(
            f"{name} is given no tensor, so there is nothing for a kernel to do. Write a tensor {EXAMPLE}."
        )
    scalars = [
        f"{label} = {leaf!r}"
        for label, leaf in _leaves(signature, call if "args" in options else calls[0])
        if not isinstance(leaf, torch.Tensor)
    ]
    tensors = [_tensor(label, each) for label, each in zip(names, described, strict=True)]
    return {
        "tree": repr(tree),
        "scalars": scalars,
        "tensors": tensors,
        "dims": dims,
        "timed": timed,
        "from_examples": "examples" in options,
    }


def _bind(name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Json, what: str) -> Call:
    """Every call gives every parameter, in one form, so that a kernel's own defaults never matter."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"{name}{signature} cannot take {what}: {error}. Give one value for each parameter."
        ) from None
    bound.apply_defaults()
    return bound.args, dict(sorted(bound.kwargs.items()))


def _leaves(signature: inspect.Signature, call: Call) -> Iterator[tuple[str, Any]]:
    """Each value of the call, in the order of `portable.flatten`, with the expression that reaches it."""

    def walk(label: str, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value) in (tuple, list, dict):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk(f"{label}[{key!r}]", item)
        else:
            yield label, value

    kinds = {each.kind: each.name for each in signature.parameters.values()}
    named = [each.name for each in signature.parameters.values() if each.kind < each.VAR_POSITIONAL]
    for index, value in enumerate(call[0]):
        extra = f"{kinds.get(inspect.Parameter.VAR_POSITIONAL)}[{index - len(named)}]"
        yield from walk(named[index] if index < len(named) else extra, value)
    for key, value in call[1].items():
        yield from walk(
            key if key in signature.parameters else f"{kinds.get(inspect.Parameter.VAR_KEYWORD)}[{key!r}]",
            value,
        )


def _tree(signature: inspect.Signature, call: Call) -> tuple[portable.Tree, list[str]]:
    """The call without its tensors, and their names."""
    for label, leaf in _leaves(signature, call):
        if portable.flatten(leaf, [])[0] == "unsupported":
            raise UsageError(
                f"The argument {label} is a {type(leaf).__name__}. An argument may be a plain tensor, a "
                "number, a string, a dtype, None, or a tuple, list or dict of those. Wrap the code in a "
                "function that takes only such arguments."
            )
    return portable.flatten(call, []), [
        label for label, leaf in _leaves(signature, call) if isinstance(leaf, torch.Tensor)
    ]


def _check_dims(described: list[Described], dims: Json) -> None:
    in_shapes = {size[0] for each in described for size in each.shape if not isinstance(size, int)}
    in_bounds = {each.values["below"][0] for each in described if isinstance(each.values.get("below"), list)}
    for name in sorted((in_shapes | in_bounds) - dims.keys()):
        raise UsageError(
            f"--args uses the dimension {name}. Give its sizes, as in --dim {name}=1..4096 or {name}=16,4096."
        )
    for name in sorted(dims.keys() - in_shapes):
        if name not in in_bounds or len(dims[name].get("sizes", ())) != 1:
            raise UsageError(
                f"--dim gives {name}, which no shape in --args has. Use it there, or leave it out."
            )


def _tensor(label: str, described: Described) -> Json:
    contiguous = [[axis, 0] for axis in reversed(range(len(described.shape)))]
    return {
        "name": label,
        "dtype": described.dtype,
        "shape": described.shape,
        "layout": described.layout or contiguous,
        "values": described.values,
        "needs_grad": described.needs_grad
        and described.dtype in ("float16", "bfloat16", "float32", "float64"),
    }


def _try(target: Any, name: str, calls: list[Call]) -> None:
    """On copies, so that code which works in place changes nothing of the user's."""
    for number, (args, kwargs) in enumerate(tree_map_only(torch.Tensor, _copy, calls), 1):
        if isinstance(target, torch.nn.Module):
            held = {path: _copy(each) for path, each in modules.tensors_of(target).items()}
            function = portable.with_tensors(target, held).forward
        else:
            function = target
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            raise UsageError(
                f"{name} fails on example {number}: {code.explain(error)}. Fix the code or the example."
            ) from None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor.detach())


def _add_module(spec: Json, module: torch.nn.Module) -> list[Any]:
    """Returns the classes and functions that the module is made of."""
    held = modules.tensors_of(module)
    spec["skeleton"], referred = modules.skeleton(module, held)
    spec["module"] = {
        "tree": repr(portable.describe(module)),
        "outline": str(module)[:4000],
        "training": module.training,
        "methods": portable.methods_digest(module),
    }
    for path, each in held.items():
        dtype, layout = str(each.dtype).removeprefix("torch."), examples.layout_of(each)
        is_parameter = isinstance(each, torch.nn.Parameter)
        tensor = _tensor(f"self.{path}", Described(dtype, list(each.shape), {}, layout, each.requires_grad))
        spec["tensors"].append(tensor | {"path": path, "is_parameter": is_parameter})
    torch.save({path: each.detach().cpu() for path, each in held.items()}, file := io.BytesIO())
    spec["attachments"] = [attachments.put(file.getvalue())]
    return [
        each
        for each in referred
        if each.__module__.partition(".")[0] not in ("builtins", "collections", "copyreg", "torch")
    ]


def _add_code(spec: Json, roots: list[Any], named: list[tuple[str, str]]) -> dict[str, str]:
    """Record which definitions the target uses. Returns the files that a judge needs."""
    local = [each for each in roots if not embedding.is_importable(each)]
    named += [(each.__module__, each.__name__) for each in roots if embedding.is_importable(each)]
    source = embedding.embed(local) if local else ""
    spec["embedded"] = f"_original_{hashlib.sha256(source.encode()).hexdigest()[:8]}" if source else None
    used = code.used_names(named, source)
    spec["definitions"] = {
        module: [names, portable.digest(portable.source_of(module), names)] for module, names in used.items()
    }
    excerpts = {
        f"{module.replace('.', '/')}.py": code.excerpt(module, names) for module, names in used.items()
    }
    embedded = {f"{spec['embedded']}.py": source} if source else {}
    spec["excerpts"] = {file: text[:MAX_EXCERPT] for file, text in (embedded | excerpts).items()}
    live = (
        (module, name, getattr(importlib.import_module(module), name, ...))
        for module, names in used.items()
        for name in names
    )
    spec["constants"] = repr([each for each in live if type(each[2]) in portable.SCALARS])
    return code.files((module for module, _ in named), source) | embedded
