"""A drop-in PyTorch op: one file with the kernel, what it was verified for, and the code that guards it."""

import ast
import builtins
import hashlib
import importlib.util
import inspect
import pprint
import re
import textwrap
from pathlib import Path
from types import ModuleType

from ..evaluator.formats.function import describing, portable, programs
from ..evaluator.protocol import Json, Result, UsageError
from ..evaluator.task import label
from ..search.archive import Archive
from ..storage.records import Candidate
from ..support.text import against_baseline, microseconds
from . import launcher, op_guards, op_library, op_runtime, op_tape
from .output import Output

CLEAR_LOSS = 1.05  # Where the kernel takes this many times as long as the original, the original runs.
FILE = """\
{docstring}

from math import inf as _inf
from math import nan as _nan
{imports}
__all__ = [{name!r}]

_KERNEL = {kernel}

_VERIFIED = {verified}


def _runtime():
{runtime}

    return FastOp, load


_FastOp, _load = _runtime()
{embedded}{definition}
"""
FUNCTION = "{name} = _FastOp(_VERIFIED, _KERNEL, {original}).function()"
MODULE = '''\
_op = _FastOp(_VERIFIED, _KERNEL, None)


def {name}(module):
    """Return a wrapper that shares the module's parameters, and runs the kernel where that was verified."""
    return _op.wrap(module, {name})'''


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    """A function's op is made here. Another format has one if this folder has its FORMAT_op.py."""
    if importlib.util.find_spec(own := f"{__package__}.{archive.brief.format}_op"):
        output: Output = importlib.import_module(own).render(archive, candidate)
        return output
    if archive.brief.format != "function":
        raise UsageError(
            f"{archive.brief.name} is not a function or a module of your own, so it has no op. "
            "Give the code as --task MODULE:NAME, or leave --as out."
        )
    spec, machine = archive.problem.spec | archive.brief.facts, archive.timed_on(candidate)
    assert machine
    if any(path.stem == module.partition(".")[0] for module in spec["definitions"]):
        raise UsageError(
            f"{path} would hide the original's module, which it imports. Use -o fast_{path.name}."
        )
    result, name = archive.reported(candidate), spec["name"]
    kernel = launcher.inline(archive.source(candidate), current_stream=True)
    verified = _verified(spec, kernel, "CPU" if machine.gpu == "cpu" else machine.name, result)
    embedded = archive.problem.files.get(f"{spec['embedded']}.py")
    is_imported = "module" not in spec and not embedded
    text = FILE.format(
        docstring=quoted(_docstring(spec, machine.name, result, archive.brief.baseline_name)),
        imports=f"\nfrom {spec['original']} import {name} as _original\n" if is_imported else "",
        name=name,
        kernel=quoted(kernel),
        verified=_literal(verified),
        runtime=runtime(name),
        embedded=f"_embedded = _load({spec['embedded']!r}, {quoted(embedded)})\n" if embedded else "",
        definition=(MODULE if "module" in spec else FUNCTION).format(
            name=name, original="_original" if is_imported else f"_embedded.{name}"
        ),
    )
    use = f"{name}(module) wraps your module" if "module" in spec else f"{name} replaces your function"
    notes = [f"Its {use}. It runs the kernel where that was verified, and the original elsewhere."]
    if losses := [label(sizes) or "its only shape" for sizes, gains in verified["timed"] if not gains]:
        notes.append(f"The original is faster, and so is used, near {'; '.join(losses)}.")
    return Output(text, notes)


def _verified(spec: Json, kernel: str, device: str, result: Result) -> Json:
    """What the guards in `op_guards.py` hold a call to."""
    tensors, digest = spec["tensors"], hashlib.sha256(kernel.encode()).hexdigest()[:8]
    return {
        "name": spec["name"],
        "op": f"{re.sub(r'[^A-Za-z0-9]', '_', spec['name']).strip('_') or 'op'}_{digest}",
        "entry": programs.entry_point(spec),
        "device": device,
        "tree": portable.evaluate(spec["tree"]),
        "positional": [name for name, kind, _ in spec["parameters"] if kind.startswith("POSITIONAL")],
        "defaults": {name: portable.evaluate(tree) for name, tree in spec["defaults"].items()},
        "tensors": [
            (
                each["name"],
                each["dtype"],
                each["shape"],
                each["layout"],
                spec["backward"] and each["needs_grad"],
            )
            for each in tensors
        ],
        "weights": [tuple(each["path"].split(".")) for each in tensors if "path" in each],
        "module": portable.evaluate(spec["module"]["tree"]) if "module" in spec else None,
        "methods": spec["module"]["methods"] if "module" in spec else None,
        "constants": portable.evaluate(spec["constants"]),
        "definitions": spec["definitions"],
        "autocast": spec["autocast"],
        "written": spec["written"],
        "result": portable.evaluate(spec["result"]),
        "outputs": spec["outputs"],
        "saved_outputs": spec.get("saved_outputs"),  # An older run lacks these two.
        "output_orders": spec.get("output_orders"),
        "gradient_orders": [portable.order_of(each["layout"]) for each in tensors],
        "ranges": {name: dim["range"] for name, dim in spec["dims"].items() if "range" in dim},
        "timed": list(zip(spec["timed"], _gains(spec, result), strict=True)),
    }


def _gains(spec: Json, result: Result) -> list[bool]:
    """For each timed shape, whether the kernel should run in place of the eager original."""
    shares = spec.get("eager") or [1.0] * len(result.cases)
    return [
        case.time_us < CLEAR_LOSS * share * (case.baseline_us or 0)
        for case, share in zip(result.cases, shares, strict=True)
    ]


def _docstring(spec: Json, device: str, result: Result, baseline_name: str) -> str:
    name, passes = spec["name"], "Forward plus backward" if spec["backward"] else "A call"
    call = f"{name}(module)" if "module" in spec else name
    times = [
        f"- {case.case}: {microseconds(case.time_us)}, against {microseconds(case.baseline_us)}"
        + ", so the original runs" * (not gains)
        for case, gains in zip(result.cases, _gains(spec, result), strict=True)
    ]
    checks = [
        "Outputs and gradients were" if spec["backward"] else "Outputs were",
        f"checked against the original's on fresh inputs, also in these uses: {', '.join(spec['uses'])}.",
        "" if spec["backward"] else "Gradients come from the original.",
    ]
    conditions = ["with these arguments", "with tensors aligned to 16 bytes"]
    conditions.append(" or ".join(["with autocast off", *(f"in {dtype}" for dtype in spec["autocast"])]))
    if "module" in spec:
        mode = "training" if spec["module"]["training"] else "eval"
        conditions.append(f"on a module in {mode} mode that has the same layers and attributes")
    paragraphs = [
        f"A faster {name}, found by evolve.",
        _wrapped(f"{passes} on the {device} is {against_baseline(result, baseline_name)}:", *times),
        *(_wrapped(f"Warning: {warning}.") for warning in result.warnings),
        _wrapped(" ".join(checks)),
        _wrapped(
            f"The kernel runs only on such a device, {', '.join(conditions)}. Any other call runs the "
            "original. No guard reads a tensor's values, so the ranges of values here are assumed:",
            *(f"- {line}" for line in describing.arguments(spec, for_the_owner=True)),
        ),
        _wrapped(
            f"`{call}.uses_kernel(...)` says which path a call takes, and `.why_original(...)` says why."
        ),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _wrapped(sentences: str, *items: str) -> str:
    return "\n".join([textwrap.fill(sentences, 100), *items])


def quoted(text: str) -> str:
    """A string literal that shows the text as it is, where Python allows that."""
    for quotes in ('"""', "'''"):
        is_plain = text.replace("\n", "").replace("\t", "").isprintable()
        if is_plain and quotes not in text and text.endswith("\n"):
            return f"r{quotes}{text}{quotes}"
    return "(\n" + "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True)) + ")"


class _Special(float):
    def __repr__(self) -> str:
        return float.__repr__(self).replace("inf", "_inf").replace("nan", "_nan")


def _literal(value: object) -> str:
    def mark(each: object) -> object:
        if isinstance(each, dict):
            return {key: mark(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return type(each)(map(mark, each))
        return _Special(each) if isinstance(each, float) else each

    return pprint.pformat(mark(value), width=110, compact=True, sort_dicts=False)


def runtime(name: str, *more: ModuleType) -> str:
    """The body of a function, so that the op's `name` can hide none of its names."""
    parts = ['"""Guards the kernel, and registers it as an op. This is the same in every export."""']
    parts += [f"from builtins import {name}"] * hasattr(builtins, name)
    for module in (portable, op_guards, op_tape, op_library, op_runtime, *more):
        lines = (source := inspect.getsource(module)).split("\n")
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.Expr) or (isinstance(node, ast.ImportFrom) and node.level):
                del lines[node.lineno - 1 : node.end_lineno]
        parts.append(re.sub(r"\n{3,}", "\n\n", "\n".join(lines).strip()))
    return textwrap.indent("\n\n".join(parts), "    ")
