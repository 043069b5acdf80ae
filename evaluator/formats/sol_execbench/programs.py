"""The program that compiles the reference, and how a program's `run` is called."""

import ast
import warnings

from ..base import COMPILE_MODE_KNOB
from .spec import Spec

MOST_STATIC_SHAPES = 16  # With more workloads, compiling for each would take longer than a search.
COMPILED = """\
{reference}


import torch
import torch._dynamo

{knob}

torch._dynamo.config.recompile_limit = {limit}
_compiled = torch.compile(run, dynamic={dynamic}, mode=MODE)


def run({inputs}):
    return _compiled({inputs})
"""


def compiled(spec: Spec) -> str:
    return COMPILED.format(
        reference=spec.definition.reference.rstrip(),
        knob=COMPILE_MODE_KNOB,
        limit=MOST_STATIC_SHAPES,
        dynamic=False if len(spec.workloads) <= MOST_STATIC_SHAPES else None,
        inputs=", ".join(spec.definition.inputs),
    )


def parsed(source: str) -> ast.Module:
    """A program that does not parse is empty here. The judge reports its error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def entry(source: str) -> ast.FunctionDef | None:
    found = [node for node in parsed(source).body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    return found[-1] if found else None


def takes_outputs(source: str, inputs: int) -> bool:
    """Whether `run` needs more than the inputs. The judge and an export both go by this, so they agree."""
    run = entry(source)
    return bool(run and len(run.args.posonlyargs + run.args.args) - len(run.args.defaults) > inputs)
