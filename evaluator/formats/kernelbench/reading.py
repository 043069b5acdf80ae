"""Reads a KernelBench problem: one file with a model and its inputs."""

from __future__ import annotations

from pathlib import Path

from ...protocol import Problem, UsageError
from .. import sources

NAMES = ("Model", "get_inputs", "get_init_inputs")


def read(path: Path) -> Problem:
    text = sources.text(path)
    module = sources.parse(text, path)
    if missing := sources.undefined(module, NAMES):
        if any(path.parent.glob("task.y*ml")):
            remedy = f"For the GPU MODE problem that it is part of, give the folder: {path.parent}/"
        elif not sources.undefined(module, ("ModelNew",)):
            remedy = "It has a ModelNew, so it is a solution: give --task the problem that it solves."
        else:
            remedy = "A KernelBench problem defines class Model, get_inputs() and get_init_inputs()."
        raise UsageError(f"{path} does not define {' or '.join(missing)}. {remedy}")
    return Problem(sources.safe_name(path.stem), "kernelbench", {"reference.py": text})
