"""Tries a user's task before any candidate, so that no candidate is blamed for the task's own faults."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..closeness import tensors
from ..protocol import TaskFault, UsageError
from ..task import Case, Task, label
from . import task_errors
from .trial import Trial, running

NARROW_SEED_BITS = 14


def examine(task: Task) -> list[str]:
    """Raises unless the reference passes every case. Returns a warning for each way to fool the check."""
    try:
        with running(task, task.benchmarks()[-1]):
            unchecked = task.prepare()
        for case in (*task.tests(), *task.benchmarks()):
            _check_reference(task, case)
        warnings = _weaknesses(task)
        if warnings and task.seed_bits > NARROW_SEED_BITS:
            # A generator that adds the seed to its values drowns them, and then much passes.
            wide, task.seed_bits = task.seed_bits, NARROW_SEED_BITS
            if not _weaknesses(task):
                return unchecked
            task.seed_bits = wide
    except TaskFault as fault:
        raise UsageError(f"{task.name}: {fault.reason}\n{task_errors.remedy(task, fault)}") from None
    except torch.OutOfMemoryError:
        raise UsageError(f"{task.name} does not fit in the GPU's free memory. Use a larger GPU.") from None
    return unchecked + warnings


def _check_reference(task: Task, case: Case) -> None:
    trial = Trial(task, case)
    if problem := trial.mismatch(trial.answer()):
        raise TaskFault(label(case), f"its check refuses its own reference: {problem}")


def _weaknesses(task: Task) -> list[str]:
    case, *others = task.weakness_cases()
    fooled = _passes(task, case)
    for other in others:
        fooled = fooled and [name for name in _passes(task, other) if name in fooled]
    return [
        f"the task's check passes {name} (at {label(case)}), so a kernel that does nothing could win. "
        "Tighten the check, and read the winner"
        for name in fooled
    ]


def _passes(task: Task, case: Case) -> list[str]:
    trial = Trial(task, case)
    return [name for name, output in _idle_outputs(trial) if not trial.mismatch(output)]


def _idle_outputs(trial: Trial) -> Iterator[tuple[str, Any]]:
    """What a kernel that does no work could return."""
    answer, buffers = trial.answer(), trial.task.form(trial.case).outputs
    yield "zeros", tree_map_only(torch.Tensor, torch.zeros_like, answer)
    inputs = [tensor for index, tensor in enumerate(tensors(trial.data)) if index not in buffers]
    twins = {(tensor.shape, tensor.dtype): tensor for tensor in reversed(inputs)}
    if (outputs := tensors(answer)) and all((t.shape, t.dtype) in twins for t in outputs):
        trial.restore()
        untouched = tree_map_only(torch.Tensor, lambda t: twins[t.shape, t.dtype].detach().clone(), answer)
        yield "the untouched input", untouched
