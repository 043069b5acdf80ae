"""A KernelBench problem: one file with a model and its inputs."""

import contextlib

from ...protocol import Brief, Problem, UsageError
from .. import sources
from ..base import COMPILE_MODE_KNOB, Format, Target

NEEDED = ("Model", "get_inputs", "get_init_inputs")
# Each of these follows the problem's own source.
EAGER = "\n\n\nclass ModelNew(Model):\n    pass\n"
COMPILED = f"""


import torch
import torch._inductor.config

torch._inductor.config.fallback_random = True  # Dropout then draws the same masks as in eager mode.
{COMPILE_MODE_KNOB}


class ModelNew(Model):
    forward = torch.compile(Model.forward, dynamic=False, mode=MODE)
"""


class KernelBenchFormat(Format):
    accepts = "a KernelBench .py file"
    task = f"{__name__}.task:KernelBench"
    entry_point = "ModelNew"
    options = ("precision",)

    def recognises(self, target: Target) -> bool:
        return target.exists and target.path.suffix.lower() == ".py" and not target.path.is_dir()

    def is_task(self, target: Target) -> bool:
        """Not a helper, which defines none of the names. A file that cannot be read is a broken task."""
        with contextlib.suppress(UsageError):
            if self.recognises(target):
                module = sources.parse(sources.text(target.path), target.path)
                return len(sources.undefined(module, NEEDED)) < len(NEEDED)
        return self.recognises(target)

    def read(self, target: Target) -> Problem:
        text = sources.text(path := target.path)
        module = sources.parse(text, path)
        if missing := sources.undefined(module, NEEDED):
            if any(path.parent.glob("task.y*ml")):
                remedy = f"For the GPU MODE problem that it is part of, give the folder: {path.parent}/"
            elif not sources.undefined(module, ("ModelNew",)):
                remedy = "It has a ModelNew, so it is a solution: give --task the problem that it solves."
            else:
                remedy = "A KernelBench problem defines class Model, get_inputs() and get_init_inputs()."
            raise UsageError(f"{path} does not define {' or '.join(missing)}. {remedy}")
        return Problem(
            sources.safe_name(path.stem), "kernelbench", {"reference.py": text}, dict(target.options)
        )

    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        source = problem.files["reference.py"].rstrip()
        return {"the reference": source + EAGER, "torch.compile": source + COMPILED}

    def default_export(self, brief: Brief) -> str:
        return "kernelbench"


FORMAT = KernelBenchFormat()
