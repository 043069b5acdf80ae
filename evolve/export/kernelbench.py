"""A KernelBench solution: the measured program, the options to give KernelBench, and what it would refuse."""

from pathlib import Path

from ..evaluator import formats
from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from . import kernelbench_rules as rules
from .launcher import inline
from .output import Output


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    if formats.get(archive.brief.format).entry_point != "ModelNew":
        raise UsageError(f"{candidate.id} defines no ModelNew for KernelBench. Export it as a plain file.")
    text, problem = inline(archive.source(candidate), current_stream=True), archive.problem
    measured = problem.spec.get("precision", "fp32")
    precision = "fp32" if measured == "tf32" else measured
    options = f"precision={precision} backend={rules.backend(text)}"
    notes = [f"It defines ModelNew. Give it to KernelBench with {options}."]
    if measured == "tf32":
        notes.append(
            "It was measured with TF32, which KernelBench-Verified turns on and KernelBench does not."
        )
    if refusals := list(rules.refusals(text)):
        notes.append(
            f"Warning: KernelBench's static check refuses this file: {'; '.join(refusals)}. "
            "Change that, or give KernelBench check_kernel=False."
        )
    if line := rules.line_with_other_dtype(problem.files.get("reference.py", ""), precision):
        notes.append(
            f"Warning: KernelBench casts every input and floating-point weight to {rules.DTYPES[precision]}. "
            f"The task seems to use another dtype (line {line}), so the kernel may get dtypes there that "
            "this run did not check."
        )
    return Output(text, notes)
