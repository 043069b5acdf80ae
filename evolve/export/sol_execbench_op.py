"""A definition's solution as a drop-in op: one file with the reference, the solution and their guards."""

import hashlib
import textwrap
from collections import defaultdict

from ..evaluator.formats.function import portable
from ..evaluator.formats.sol_execbench import describing, programs, results
from ..evaluator.formats.sol_execbench.definition import Definition
from ..evaluator.formats.sol_execbench.spec import Spec
from ..evaluator.formats.sol_execbench.workloads import Workload
from ..evaluator.protocol import CaseTime, Json, Result, UsageError
from ..evaluator.task import label
from ..search.archive import Archive
from ..storage.records import Candidate
from ..support.text import against_baseline, microseconds
from . import launcher, op, sol_execbench_runtime
from .output import Output

FILE = """\
{docstring}

from math import inf as _inf
from math import nan as _nan

__all__ = ["run"]

_REFERENCE = {reference}

_KERNEL = {kernel}

_VERIFIED = {verified}


def _runtime():
{runtime}

    return replacement, load


_replacement, _load = _runtime()
run = _replacement(_VERIFIED, _KERNEL, _load({module!r}, _REFERENCE).run)
"""
USE = "Its run replaces the reference's, and falls back to that outside the verified workloads."
LIMITS = (
    "The kernel runs only on such a device, with the shapes and scalars of those workloads, on contiguous "
    "tensors that are aligned to 16 bytes and need no gradient, with autocast off. It was not tried on side "
    "streams, in a CUDA graph or from several threads. So the reference runs off the default stream and "
    "during a capture, and threads take turns. `run.uses_kernel(...)` says which path a call takes, and "
    "`run.why_original(...)` says why."
)
Verified = tuple[Workload, CaseTime]


def render(archive: Archive, candidate: Candidate) -> Output:
    spec, machine, result = Spec.of(archive.problem), archive.timed_on(candidate), archive.reported(candidate)
    assert machine
    definition, calls, source = spec.definition, archive.brief.facts["calls"], archive.source(candidate)
    takes_outputs = programs.takes_outputs(source, len(definition.inputs))
    workloads, groups = dict(zip(map(label, spec.cases), spec.workloads, strict=True)), defaultdict(list)
    causes = {
        name: _why_not(definition, each, calls[name], takes_outputs) for name, each in workloads.items()
    }
    for case in result.cases:
        if not causes[case.case]:
            groups[calls[case.case]["tree"]].append((workloads[case.case], case))
    if not groups:
        cause = next(filter(None, causes.values()))
        raise UsageError(
            f"{archive.brief.name} cannot be an op, since {cause}. Leave --as out, to get a solution file."
        )
    kernel = launcher.inline(source, current_stream=True)
    name = "run_" + hashlib.sha256((definition.reference + kernel).encode()).hexdigest()[:8]
    device = "CPU" if machine.gpu == "cpu" else machine.name
    verified = [
        _verified(definition, group, calls, takes_outputs) | {"op": f"{name}_{number}", "device": device}
        for number, group in enumerate(groups.values())
    ]
    cases = [case for case in result.cases if not causes[case.case]]
    text = FILE.format(
        docstring=op.quoted(_docstring(spec, machine.name, result, cases)),
        reference=op.quoted(definition.reference.rstrip() + "\n"),
        kernel=op.quoted(kernel),
        verified=op._literal(verified),
        runtime=op.runtime("run", results, sol_execbench_runtime),
        module=f"{name}_reference",
    )
    used = sum(map(_gains, cases))
    return Output(text, [USE, f"The kernel is used at {used} of the {len(workloads)} workloads."])


def _why_not(definition: Definition, workload: Workload, call: Json, takes_outputs: bool) -> str | None:
    for name, operand in definition.inputs.items():
        if operand.shape is None and workload.inputs[name].type == "random":
            return f"its workloads give the scalar {name} no value"
    if not call["is_as_declared"]:
        return "its inputs are not contiguous tensors of the shapes and dtypes that it declares"
    if "('unsupported'," in call["result"] or call["result"].count("('tensor',") != len(definition.outputs):
        return "its reference returns something other than one tensor for each output"
    given = {axis for each in definition.inputs.values() for axis in each.shape or ()}
    made = {axis for each in definition.outputs.values() for axis in each.shape or ()} - given
    is_open = any(name in made and axis.type != "const" for name, axis in definition.axes.items())
    if takes_outputs and is_open and not given.issuperset(definition.variables):
        return "the kernel takes buffers for its outputs, whose shapes do not follow from the inputs'"
    return None


def _gains(case: CaseTime) -> bool:
    return case.time_us < op.CLEAR_LOSS * (case.baseline_us or 0)


def _verified(definition: Definition, group: list[Verified], calls: Json, takes_outputs: bool) -> Json:
    """What `FastOp` and the guards hold a call to. Each axis is a dimension whose sizes are listed."""
    call, tensors = (
        calls[group[0][1].case],
        {k: v for k, v in definition.inputs.items() if v.shape is not None},
    )
    tree, axes = (
        portable.evaluate(call["tree"]),
        {axis for each in tensors.values() for axis in each.shape or ()},
    )
    buffers = {
        tuple(tuple(each.shape_at(workload.axes)) for each in tensors.values()): [
            each.shape_at(workload.axes) for each in definition.outputs.values()
        ]
        for workload, _ in group
    }
    return {
        "name": "run",
        "entry": "run",
        "tree": tree,
        "scalars": tuple(value for kind, value in tree[1][0][1] if kind in ("bool", "int", "float")),
        "positional": list(definition.inputs),
        "tensors": [
            (
                name,
                each.torch_dtype,
                [(axis, 1, 0) if axis in definition.axes else int(axis) for axis in each.shape or ()],
                [(axis, 0) for axis in reversed(range(len(each.shape or ())))],
                False,
            )
            for name, each in tensors.items()
        ],
        "written": sorted({index for _, case in group for index in calls[case.case]["written"]}),
        "result": portable.evaluate(call["result"]),
        "outputs": len(definition.outputs),
        "output_dtypes": {name: each.torch_dtype for name, each in definition.outputs.items()},
        "buffers": buffers if takes_outputs else None,
        "timed": [
            ({axis: size for axis, size in workload.axes.items() if axis in axes}, _gains(case))
            for workload, case in group
        ],
        **{key: {} for key in ("defaults", "definitions", "ranges")},
        **{key: [] for key in ("weights", "constants", "autocast")},
        **dict.fromkeys(("module", "methods")),
    }


def _docstring(spec: Spec, device: str, result: Result, cases: list[CaseTime]) -> str:
    times = [
        f"- {case.case}: {microseconds(case.time_us)}, against {microseconds(case.baseline_us)}"
        + ", so the reference runs" * (not _gains(case))
        for case in cases
    ]
    paragraphs = [
        f"A faster run for the {spec.project} problem {spec.definition.name}, found by evolve.",
        op._wrapped(f"A call on the {device} is {against_baseline(result, 'the reference')}:", *times),
        op._wrapped(
            f"Outputs were checked against the reference's. {describing.tolerance_in_words(spec)} "
            "No guard reads a tensor's values, so values like these are assumed:",
            *(f"- {line}" for line in describing.inputs_in_words(spec)),
        ),
        textwrap.fill(LIMITS, 100),
    ]
    return "\n\n".join(paragraphs) + "\n"
