"""Where the search for a user's task starts: its reference, and `torch.compile` of it."""

from __future__ import annotations

from ..protocol import Problem

CALLS_THE_REFERENCE = """\
from reference import ref_kernel


def custom_kernel(data):
    return ref_kernel(data)
"""
MODE = 'MODE = "default"  # knob: "default", "max-autotune-no-cudagraphs"'
COMPILES_THE_REFERENCE = """\
import torch
from reference import ref_kernel

{mode}

# Only the first shapes that it meets are compiled, and in a timed run those are the ranked ones.
torch._dynamo.config.recompile_limit = {shapes}
compiled = torch.compile(ref_kernel, dynamic=False, mode=MODE)


def custom_kernel(data):
    return compiled(data)
"""
SUBCLASS = """\
{source}


class ModelNew(Model):
    pass
"""
COMPILED_SUBCLASS = """\
{source}


import torch

{mode}


class ModelNew(Model):
    forward = torch.compile(Model.forward, dynamic=False, mode=MODE)
"""


def seeds(problem: Problem) -> dict[str, str]:
    """By the name that each is shown under."""
    if problem.format == "kernelbench":
        source = problem.files["reference.py"].rstrip()
        eager, compiled = (form.format(source=source, mode=MODE) for form in (SUBCLASS, COMPILED_SUBCLASS))
    else:
        shapes = 1 if problem.spec["ranking_by"] == "last" else len(problem.spec["benchmarks"])
        eager, compiled = CALLS_THE_REFERENCE, COMPILES_THE_REFERENCE.format(mode=MODE, shapes=shapes)
    return {"the reference": eager, "torch.compile": compiled}
