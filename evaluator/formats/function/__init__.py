"""A function or a Module of the user's own, with its arguments given by `--args` or by examples."""

import re

from ...protocol import COMPILED_NAME, Brief, Problem
from ..base import Format, Target
from . import programs


class FunctionFormat(Format):
    accepts = "a function or a Module as MODULE:NAME"
    task = f"{__name__}.task:Function"
    entry_point = "the original's name"
    options: tuple[str, ...] = ("args", "dim", "backward", "examples", "code")

    def recognises(self, target: Target) -> bool:
        is_named = not target.exists and bool(re.search(r".:[^\W\d]\w*+\s*+$", target.text))
        return is_named or "code" in target.options

    def read(self, target: Target) -> Problem:
        """This imports torch and the user's code, to see what the name stands for."""
        from .capture import capture

        return capture(target.options.get("code", target.text), target.options)

    def try_out(self, problem: Problem, gpu: str) -> None:
        from .examining import try_out

        try_out(problem, gpu)

    def seeds(self, problem: Problem, gpu: str) -> dict[str, str]:
        """For a GPU, this runs the user's code to trace it."""
        found = {"the original": programs.eager(problem.spec)}
        if gpu != "cpu" and not problem.spec["backward"]:
            from .generating import generated

            found |= generated(problem)
        return found | ({COMPILED_NAME: programs.compiled(problem.spec)} if problem.spec["compile"] else {})

    def slow_imports(self, problem: Problem) -> list[str]:
        modules = list(problem.spec["libraries"])
        if problem.spec["backward"]:  # Autograd imports it in the first backward pass, with the GPU locked.
            modules.append("torch.fx.experimental.symbolic_shapes")
        if problem.spec["compile"]:  # Every round of a confirmation starts the baseline anew.
            modules.append("torch._inductor.compile_fx")
        return modules

    def default_export(self, brief: Brief) -> str:
        return "op"


FORMAT = FunctionFormat()
