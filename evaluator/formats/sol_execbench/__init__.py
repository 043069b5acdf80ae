"""A problem of SOL-ExecBench or FlashInfer-Bench: a definition in JSON, and its workloads."""

import os
import re
from pathlib import Path

from ...protocol import COMPILED_NAME, Brief, Problem, UsageError
from .. import sources
from ..base import Format, Target

DEFINITION_KEY = re.compile(r'"reference"\s*:\s*"')


class SolExecBenchFormat(Format):
    accepts = "a SOL-ExecBench or FlashInfer-Bench definition"
    task = f"{__name__}.task:SolExecBench"
    entry_point = "run"

    def recognises(self, target: Target) -> bool:
        if target.exists and target.path.is_dir():
            return any(os.path.lexists(target.path / name) for name in ("definition.json", "workload.jsonl"))
        return target.exists and target.path.suffix.lower() == ".json"

    def is_task(self, target: Target) -> bool:
        """Not the other JSON files that a folder of tasks may hold, such as solutions and results."""
        if not self.recognises(target) or target.path.is_dir():
            return self.recognises(target)
        try:
            return bool(DEFINITION_KEY.search(sources.text(target.path)))
        except UsageError:
            return False

    def read(self, target: Target) -> Problem:
        from . import spec

        return spec.read(
            target.path / "definition.json" if target.path.is_dir() else target.path, target.options
        )

    def try_out(self, problem: Problem, gpu: str) -> None:
        from . import spec

        spec.check_machine(problem, gpu)

    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        from . import programs, spec

        found = spec.Spec.of(problem)
        return {"the reference": found.definition.reference, COMPILED_NAME: programs.compiled(found)}

    def program(self, problem: Problem, path: Path, text: str) -> str:
        from . import solutions, spec

        is_solution = path.suffix.lower() == ".json"
        return solutions.as_program(text, path, spec.Spec.of(problem).definition) if is_solution else text

    def default_export(self, brief: Brief) -> str:
        return "solution"


FORMAT = SolExecBenchFormat()
