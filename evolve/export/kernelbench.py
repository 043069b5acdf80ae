"""A KernelBench solution: the measured program, and the backend to give KernelBench for it."""

from pathlib import Path

from ..evaluator import formats
from ..evaluator.protocol import UsageError
from ..programs import features
from ..search.archive import Archive
from ..storage.records import Candidate
from .output import Output


def render(archive: Archive, candidate: Candidate, path: Path) -> Output:
    if formats.get(archive.brief.format).entry_point != "ModelNew":
        raise UsageError(f"{candidate.id} defines no ModelNew for KernelBench. Export it as a plain file.")
    text = archive.source(candidate)
    backend = "triton" if any(each.name == "Triton" for each in features.techniques(text)) else "cuda"
    return Output(text, [f"It defines ModelNew. Give it to KernelBench with backend={backend}."])
