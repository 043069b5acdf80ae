"""A KernelBench solution as a drop-in op: one file with the problem, the solution and their guards."""

import hashlib
import inspect
import shlex
import textwrap

from ..evaluator.formats.function import portable
from ..evaluator.formats.kernelbench.models import constructor_arguments
from ..evaluator.protocol import Json, Result, UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from ..support.text import against_baseline, microseconds
from . import kernelbench_runtime, launcher, op
from .output import Output

FILE = '''\
{docstring}

from __future__ import annotations

from math import inf as _inf
from math import nan as _nan

__all__ = ["Model", "ModelNew", "get_init_inputs", "get_inputs"]

_PROBLEM = {problem}

_KERNEL = {kernel}

_VERIFIED = {verified}


def _runtime():
{runtime}

    return ModelOp, load


_ModelOp, _load = _runtime()
_problem = _load(_VERIFIED["op"] + "_problem", _PROBLEM)
_op = _ModelOp(_VERIFIED, _KERNEL, _problem)
Model, get_init_inputs, get_inputs = _problem.Model, _problem.get_init_inputs, _problem.get_inputs


def ModelNew(*args, **kwargs):
    """Build a Model from these arguments, or take one. Return a wrapper that shares its parameters."""
    return _op.model(args, kwargs, ModelNew)
'''
USE = "ModelNew(*get_init_inputs()) builds a Model, and ModelNew(model) wraps one and shares its parameters."
LIMITS = (
    "The first call builds the kernel and compares it with the original, which takes time and memory. If the "
    "kernel is found to read Model's parameters at each call, it runs with any values of them. If it "
    "renames, transposes, folds or caches them, it runs only with those that ModelNew drew, or for a "
    "wrapped model those of torch.manual_seed(42). Each call then compares the weights with a copy and "
    "waits for the answer, as it does for constant buffers. The time above includes neither that nor the "
    "guards.",
    "The kernel was not tried on side streams, in a CUDA graph or from several threads. So the original runs "
    "off the default stream and during a capture, and threads take turns.",
    "Gradients come from the original. If the model writes to an input or a buffer, or draws random numbers, "
    "the original runs wherever gradients are needed, so call it under torch.no_grad().",
    "`model.uses_kernel(...)` says which path a call takes, and `model.why_original(...)` says why.",
)


def render(archive: Archive, candidate: Candidate) -> Output:
    brief, machine, result = archive.brief, archive.timed_on(candidate), archive.reported(candidate)
    assert machine
    if not brief.facts:
        raise UsageError(
            "This run has no record of the model's shapes and dtypes, which an op needs. "
            f"`evolve resume {shlex.quote(str(archive.store.folder))} --iterations 0` adds it."
        )
    if cause := _why_no_op(brief.facts):
        raise UsageError(f"{brief.name} cannot be an op, since {cause}. Leave --as out, to get its ModelNew.")
    problem = archive.problem.files["reference.py"].rstrip() + "\n"
    kernel = launcher.inline(archive.source(candidate), current_stream=True)
    digest = hashlib.sha256((problem + kernel).encode()).hexdigest()[:8]
    verified = _verified(brief.facts) | {
        "op": f"model_{digest}",
        "device": "CPU" if machine.gpu == "cpu" else machine.name,
        "gains": (result.time_us or 0) < op.CLEAR_LOSS * (result.baseline_us or 0),
    }
    text = FILE.format(
        docstring=op.quoted(_docstring(archive, verified, machine.name, result)),
        problem=op.quoted(problem),
        kernel=op.quoted(kernel),
        verified=op._literal(verified),
        runtime=_runtime(),
    )
    notes = [USE, "It runs the kernel where that was verified, and the original elsewhere."]
    return Output(text, notes + ["The original is faster, and so is always used."] * (not verified["gains"]))


def _why_no_op(facts: Json) -> str | None:
    if facts["setup"]["resets"]:
        return "Model keeps state between calls, other than a norm's running statistics"
    if "('unsupported'," in facts["tree"] or any(strides is None for *_, strides in facts["tensors"]):
        return "an input or a weight is neither a dense tensor nor a plain value"
    if "('unsupported'," in facts["result"] or not (facts["outputs"] and facts["tensors"]):
        return "Model does not take tensors and return only tensors"
    return None


def _verified(facts: Json) -> Json:
    """What `FastOp` and the guards hold a call to."""
    return facts | {
        **{key: portable.evaluate(facts[key]) for key in ("tree", "module", "result")},
        "name": "ModelNew",
        "tensors": [(*each, False) for each in facts["tensors"]],  # The kernel gives none a gradient.
        "weights": [tuple(name.split(".")) for name in facts["weights"]],
        "defaults": {},
        "constants": (),
        "definitions": {},
        "autocast": [],
    }


def _docstring(archive: Archive, verified: Json, device: str, result: Result) -> str:
    inputs = verified["tensors"][: len(verified["tensors"]) - len(verified["weights"])]
    matmul, cudnn = verified["tf32"]
    flags = f", allow_tf32 is {matmul} for matmul and {cudnn} for cuDNN" * (verified["device"] != "CPU")
    paragraphs = [
        f"A faster Model for the KernelBench problem {archive.brief.name}, found by evolve.",
        USE if verified["gains"] else f"{USE} The original is faster, and so is always used.",
        f"A call on the {device} takes {microseconds(result.time_us)}, against "
        f"{microseconds(result.baseline_us)}: {against_baseline(result, archive.brief.baseline_name)}. "
        f"Outputs were checked against Model's at precision {verified['setup']['precision']}, on fresh draws "
        "of get_inputs(), and where Model is stable there, on signed and scaled inputs and other weights. "
        "No guard reads an input's values, so such ranges are assumed.",
        "The kernel runs only on such a device, for a model in training mode with the layers and attributes "
        f"that get_init_inputs() gives, where autocast is off{flags}, and the inputs are "
        f"{', '.join(f'{dtype}{shape}' for _, dtype, shape, *_ in inputs)}, with the strides of get_inputs() "
        "and aligned to 16 bytes. Any other call runs the original.",
        *LIMITS,
    ]
    return "\n\n".join(textwrap.fill(each, 100) for each in paragraphs) + "\n"


def _runtime() -> str:
    helper = textwrap.indent(inspect.getsource(constructor_arguments).strip(), "    ")
    return f"{op.runtime('ModelNew', kernelbench_runtime)}\n\n{helper}"
