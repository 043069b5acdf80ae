"""Turns a group of calls into a task, which is a function's task that also knows its step."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from ..evaluator.formats.function import capture, embedding, examining, loading, portable
from ..evaluator.formats.function.inputs import Inputs, Unsupported
from ..evaluator.formats.function.runner import Runner
from ..evaluator.protocol import Json, Problem, UsageError
from ..evaluator.sandbox import builds
from .groups import Group
from .step import Step
from .tracing import name_of


def make(group: Group, step: Step, device: torch.device, worth: float) -> Problem:
    """Raises `UsageError` with the reason, if no kernel could stand in for these calls."""
    examples = [group.example(shapes, device) for shapes in group.examples]
    if dtype := group.form.autocast:
        compute = functools.partial(group.call, examples[0])
        if not examining.ignores_autocast(compute, device, dtype):
            raise UsageError(
                "Autocast changes what it computes, and a kernel is verified without autocast. "
                f"Convert the model with .to({dtype}) instead."
            )
    with _as_a_script(step.home):
        problem = capture.capture(group.target, {"examples": examples, "backward": group.has_backward})
    if not any(group.needs_grad):  # To `capture`, examples without gradients leave the question open.
        for tensor in problem.spec["tensors"]:
            tensor["needs_grad"] &= "path" in tensor
    _try_out(problem, device)
    origin: Json = {"name": step.text, "folder": str(Path.cwd()), "layer": name_of(group.kind)}
    if not embedding.is_module(group.target):
        home = group.target.__module__ if problem.spec["embedded"] else problem.spec["original"]
        origin["function"] = {"home": home, "digest": portable.functions_digest([group.target])}
    return replace(problem, spec=problem.spec | {"worth": worth, "step": origin})


@contextlib.contextmanager
def _as_a_script(home: str | None) -> Iterator[None]:
    """Importing the step's file builds the whole model, so a task gets a copy of the definitions it needs."""
    with mock.patch.object(sys.modules[home or "__main__"], "__spec__", None):
        yield


def _try_out(problem: Problem, device: torch.device) -> None:
    """As a judge will, so that no task is written that a run would refuse."""
    spec, case = problem.spec, problem.spec["timed"][0]
    try:
        with mock.patch.object(sys, "path", [*sys.path, str(builds.unpacked(problem.files))]):
            original = Runner(spec)
        examining.check_memory(spec, original, device.type == "cpu")
        facts = examining.behaviour(original, inputs := Inputs(spec, original, device), case)
        if spec["backward"] and any(spec["tensors"][index]["needs_grad"] for index in facts["written"]):
            raise UsageError("It writes into an input that needs a gradient. Make it work out of place.")
        original(inputs.generate(case, 1))
    except UsageError:
        raise
    except Unsupported as error:
        raise UsageError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
    except Exception as error:  # noqa: BLE001 - the user's code may raise anything
        raise UsageError(f"It fails on fresh values like the step's: {loading.explain(error)}.") from None
