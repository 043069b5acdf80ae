"""A GPU MODE problem: a folder with a task.yml."""

import os

from ...protocol import Problem
from ..base import COMPILE_MODE_KNOB, Format, Target

EAGER = "from reference import ref_kernel\n\n\ndef custom_kernel(data):\n    return ref_kernel(data)\n"
COMPILED = """\
import torch
from reference import ref_kernel

{mode}

# Only the first shapes that it meets are compiled, and in a timed run those are the ranked ones.
torch._dynamo.config.recompile_limit = {shapes}
compiled = torch.compile(ref_kernel, dynamic=False, mode=MODE)


def custom_kernel(data):
    return compiled(data)
"""


class GpuModeFormat(Format):
    accepts = "a GPU MODE problem's folder"
    task = f"{__name__}.task:GpuMode"
    package_remedy = "A task may also list a file under `files` in task.yml."

    def recognises(self, target: Target) -> bool:
        """Any folder, so that one without a task.yml gets advice. Other folder formats are listed first."""
        return target.exists and (target.path.is_dir() or target.path.suffix.lower() in (".yml", ".yaml"))

    def is_task(self, target: Target) -> bool:
        return any(os.path.lexists(target.path / name) for name in ("task.yml", "task.yaml"))

    def read(self, target: Target) -> Problem:
        from . import folder  # It imports yaml, which most commands do not need.

        return folder.read(target.path)

    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        shapes = 1 if problem.spec["ranking_by"] == "last" else len(problem.spec["benchmarks"])
        return {
            "the reference": EAGER,
            "torch.compile": COMPILED.format(mode=COMPILE_MODE_KNOB, shapes=shapes),
        }


FORMAT = GpuModeFormat()
