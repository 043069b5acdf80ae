"""A problem as a run stores it: one definition, with its workloads."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ... import device
from ...protocol import Json, Problem, UsageError
from .. import sources
from . import definition, stored, workloads
from .definition import Definition
from .workloads import FLASHINFER, Workload

COPIES = 16  # Of a workload's tensors, among the judge, its check in float64 and the workers.
MOST_BYTES = 256 << 30  # No GPU has more.
SCALED_MATMUL = re.compile(r"scaled_(?:grouped_)?mm\w*\(")
CHOICE = re.compile(r"\.(?:topk|argmax|argmin|argsort|sort)\(")


class Spec(msgspec.Struct):
    definition: Definition
    workloads: list[Workload]  # From the smallest to the largest.
    project: str
    attachments: list[str]
    compile: bool

    @classmethod
    def of(cls, problem: Problem) -> "Spec":
        return msgspec.convert(problem.spec, cls)

    @property
    def cases(self) -> list[Json]:
        return workloads.cases(self.definition, self.workloads)

    def matched_share(self, workload: Workload) -> float:
        """The share of an output's elements that must be within the tolerance."""
        if (stated := workload.tolerance.required_matched_ratio) is not None:
            return stated
        if self.project != FLASHINFER:
            return 0.99
        return (
            0.95 if self.definition.op_type == "moe" or "moe_fp8_block_scale" in self.definition.name else 1
        )

    def allows_outliers(self, workload: Workload) -> bool:
        """Whether the rest may be far off. One rounding can change a choice, such as that of an expert."""
        is_stated = workload.tolerance.required_matched_ratio is not None
        return is_stated or bool(CHOICE.search(self.definition.reference))


def read(path: Path, options: Mapping[str, Any]) -> Problem:
    found = definition.read(path)
    if found.op_type == "sampling":
        raise UsageError(
            f"{path} is a sampling problem, whose result is random. evolve compares values, not "
            "distributions, so it cannot judge one. Choose another problem."
        )
    listed, project = workloads.read(file := workloads.find(path, found), found)
    spec = Spec(found, listed, project, stored.attach(found, listed, file), options.get("compile", True))
    return Problem(
        sources.safe_name(found.name),
        "sol_execbench",
        {"reference.py": found.reference},
        msgspec.to_builtins(spec),
        file_names={"reference.py": "reference"},
    )


def check_machine(problem: Problem, gpu: str) -> None:
    """Refuse a problem that needs a newer GPU, or more memory than there can be."""
    spec, on_cpu = Spec.of(problem), gpu == "cpu"
    text = spec.definition.reference + repr([each.dtype for each in spec.definition.inputs.values()])
    if SCALED_MATMUL.search(text):
        is_block_scaled = bool(re.search(r"float4_e2m1|float8_e8m0", text))
        capability = (0, 0) if on_cpu else device.capability(gpu)
        if is_block_scaled and capability and capability < (10, 0):
            raise UsageError(
                f"{problem.name} needs a Blackwell GPU, since its reference multiplies block-scaled "
                f"FP4 or FP8 matrices, and the {gpu.upper()} cannot. Run it on one, such as with --gpu b200."
            )
        if not on_cpu and capability and capability < (8, 9):
            raise UsageError(
                f"{problem.name} needs a GPU with FP8 tensor cores, such as an L4 or an H100, and the "
                f"{gpu.upper()} has none. Run it on one."
            )
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // COPIES if on_cpu else MOST_BYTES
    needed, line = max((workloads.bytes_of(spec.definition, each), each.line) for each in spec.workloads)
    if needed > limit:
        raise UsageError(
            f"The workload on line {line} of {problem.name} has tensors of "
            f"{min(needed, 1 << 100) / 2**30:.3g} GiB, and the limit {'on this CPU ' * on_cpu}is "
            f"{limit / 2**30:.3g} GiB. {'Use a GPU, or keep' if on_cpu else 'Keep'} smaller workloads."
        )
