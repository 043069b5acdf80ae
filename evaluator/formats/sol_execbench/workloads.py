"""A definition's workloads: where they are, and the sizes, inputs and tolerance of each."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ...protocol import Json, UsageError
from .. import sources
from . import documents
from .definition import DTYPES, Definition, Operand, Size, Text
from .documents import fault

MAX_BYTES = 16 << 20
MAX_WORKLOADS = 500
SOL, FLASHINFER = "SOL-ExecBench", "FlashInfer-Bench"
Bound = Annotated[float, Meta(ge=0)]


class Source(Struct, omit_defaults=True):
    """Where an input's value comes from."""

    type: Literal["random", "scalar", "safetensors", "custom"] | None = None
    value: bool | int | float | None = None
    path: Text | None = None
    tensor_key: Text | None = None
    offset: int = 0  # Of a stored tensor, in the problem's attachment.

    def __post_init__(self) -> None:
        self.type = self.type or (
            "scalar" if self.value is not None else "safetensors" if self.path else "random"
        )
        for needed in {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(self.type, ()):
            if getattr(self, needed) is None:
                raise ValueError(f"An input of the type {self.type} needs the key `{needed}`")


class Tolerance(Struct):
    max_atol: Bound = 0.01
    max_rtol: Bound = 0.01
    required_matched_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None  # None is the project's default.
    max_error_cap: Bound | None = None
    allow_negative_inf: bool = False


class Workload(Struct):
    axes: dict[str, Size]  # Once it has been read, these are all of the definition's axes.
    inputs: dict[str, Source]  # And these are all of its inputs.
    tolerance: Tolerance = field(default_factory=Tolerance)
    line: int = 0


def find(path: Path, definition: Definition) -> Path:
    """Beside the definition, or in the `workloads` folder of the trace set that holds it."""
    beside = (
        path.with_name("workload.jsonl") if path.name == "definition.json" else path.with_suffix(".jsonl")
    )
    places, usual = [beside], beside
    if top := next((each for each in path.absolute().parents if each.name == "definitions"), None):
        names, folder = (f"{path.stem}.jsonl", f"{definition.name}.jsonl"), top.with_name("workloads")
        places += sorted(each for each in folder.rglob("*.jsonl") if each.name in names)
        if path.name != "definition.json":
            usual = folder / beside.absolute().relative_to(top)
    if found := next((each for each in places if os.path.lexists(each)), None):
        return found
    raise UsageError(
        f"{path} has no workloads, since there is no {usual}. Write that file, with a line like this for "
        f"each workload:\n{example(definition, as_trace=usual != beside)}"
    )


def example(definition: Definition, as_trace: bool) -> str:
    def source(name: str, operand: Operand) -> Json:
        if definition.custom_inputs_entrypoint:
            return {"type": "custom"}
        if operand.is_index:
            return {"type": "safetensors", "path": "indices.safetensors", "tensor_key": name}
        return {"type": "scalar", "value": 1} if operand.shape is None else {"type": "random"}

    inputs = {name: source(name, operand) for name, operand in definition.inputs.items()}
    workload = {"uuid": "1", "axes": dict.fromkeys(definition.variables, 16), "inputs": inputs}
    return json.dumps({"definition": definition.name, "workload": workload} if as_trace else workload)


def read(path: Path, definition: Definition) -> tuple[list[Workload], str]:
    """The workloads from the smallest to the largest, and their project. FlashInfer-Bench's are in traces."""
    found, projects = list[Workload](), set[str]()
    for number, line in enumerate(sources.text(path, MAX_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        document = documents.parse(line, where := f"{path}, line {number}")
        if is_trace := isinstance(document, dict) and "workload" in document:
            if document.get("definition", definition.name) != definition.name:
                continue
            document = document["workload"]
        projects.add(FLASHINFER if is_trace else SOL)
        if len(projects) > 1:
            raise UsageError(f"{where}: some lines are traces, and some are bare workloads. Use one form.")
        if len(found) == MAX_WORKLOADS:
            raise UsageError(f"{path} has over {MAX_WORKLOADS} workloads, which is the limit. Keep fewer.")
        found.append(_workload(document, definition, where, number))
    if not found:
        raise UsageError(
            f"{path} has no workload for {definition.name}. Add a line like this:\n"
            f"{example(definition, as_trace=False)}"
        )
    found.sort(key=lambda each: math.prod(each.axes.get(name, 1) or 1 for name in definition.variables))
    return found, projects.pop()


def _workload(document: Any, definition: Definition, where: str, number: int) -> Workload:
    documents.check_entries(document, "axes", Size, where)
    documents.check_entries(document, "inputs", Source, where)
    given = documents.convert(document, Workload, where)
    for name, source in given.inputs.items():
        if name not in definition.inputs:
            known = ", ".join(definition.inputs)
            raise fault(where, f"inputs.{name}", "the definition has no such input", f"Use one of: {known}.")
        if source.type == "custom" and not definition.custom_inputs_entrypoint:
            raise fault(
                where, f"inputs.{name}", "it is custom, and the definition has no custom_inputs_entrypoint"
            )
    inputs = {name: given.inputs.get(name, Source()) for name in definition.inputs}
    return Workload(definition.resolve(given.axes, where), inputs, given.tolerance, number)


def cases(definition: Definition, workloads: list[Workload]) -> list[Json]:
    """Each is named by its variable axes, and where those do not tell it apart, by its line in the file."""
    named: list[Json] = [
        {name: each.axes[name] for name in definition.variables if name in each.axes} for each in workloads
    ]
    counts = Counter(map(repr, named))
    return [
        case if case and counts[repr(case)] == 1 else case | {"workload line": each.line}
        for case, each in zip(named, workloads, strict=True)
    ]


def bytes_of(definition: Definition, workload: Workload) -> int:
    """Of its inputs and outputs."""
    operands = (*definition.inputs.values(), *definition.outputs.values())
    return sum(math.prod(each.shape_at(workload.axes)) * DTYPES[each.dtype][1] for each in operands)
