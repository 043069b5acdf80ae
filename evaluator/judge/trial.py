"""One secret input with its answer. This lives in the judge alone."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from .. import rounding
from ..closeness import copied, tensors
from ..ipc.layout import POISON, Layout, same
from ..protocol import TaskFault
from ..task import Case, Task
from . import task_errors

SLACK_BYTES = 256 << 20  # Room for an output of the wrong dtype or shape, so that the reason can name it.
_task_runs = threading.RLock()  # A task may use torch's one global generator, and set its global flags.


class Trial:
    def __init__(self, task: Task, case: Case) -> None:
        self.task, self.case = task, case
        inputs, answer = Layout(task.device, compact=False), Layout(task.device)
        with running(task, case):
            form, started = task.form(case), time.monotonic()
            self.data = task.generate(case, secrets.randbits(task.seed_bits))
            self.tree = inputs.add(self.data)
            for index in form.compared & form.outputs:  # As the worker gets them.
                inputs.placed[index][1].fill_(POISON)
            changing = form.updated | form.compared
            self._in_place = [(inputs.placed[i][1], inputs.placed[i][1].clone()) for i in changing]
            self._has_answer, self.compared = form.answer_bytes is None, sorted(form.compared)
            expected = task.reference(self.data) if self._has_answer or self.compared else None
            # An output may be a view of an input, which `restore` changes.
            self._expected = None if not self._has_answer else copied(expected) if changing else expected
            self._written = copied([tensors(self.data)[index] for index in self.compared])
            answer.add((self._expected, self._written))
            if task.device.type == "cuda":
                torch.cuda.synchronize()
            self.seconds = time.monotonic() - started
        self.is_constant = not changing  # Otherwise a check rewrites its input, and jobs cannot share it.
        self.size, self.answer_size = inputs.end, (form.answer_bytes or 0) + answer.end
        self.arena_size = self.size + self.answer_size + min(self.answer_size, SLACK_BYTES) + (1 << 16)
        self._inputs = [place for index, place in enumerate(inputs.placed) if index not in form.outputs]
        writable = form.outputs | form.updated
        self._read_only = [place for index, place in enumerate(inputs.placed) if index not in writable]
        starts = [offset for offset, _ in inputs.placed] + [inputs.end]
        self._guards = [
            (at + len(part), end) for (at, part), end in zip(inputs.placed, starts[1:], strict=True)
        ]

    def stage(self, arena: torch.Tensor) -> None:
        """Write the input, with poison in the output buffers and all round."""
        self.restore()
        end = 0
        for offset, content in self._inputs:
            arena[end:offset].fill_(POISON)
            end = offset + len(content)
            arena[offset:end].copy_(content)
        arena[end : self.size].fill_(POISON)

    def input_changed(self, arena: torch.Tensor) -> bool:
        return not all(same(arena[at : at + len(content)], content) for at, content in self._read_only)

    def guard_changed(self, arena: torch.Tensor) -> bool:
        guards = [arena[start:end] for start, end in self._guards]
        return bool(guards and torch.cat(guards).ne(POISON).any())

    def answer(self) -> Any:
        """The reference's output, in memory that no check will write to."""
        if self._has_answer:
            return self._expected
        with running(self.task, self.case):
            self.restore()
            return copied(self.task.reference(self.data))

    def mismatch(self, output: Any) -> str | None:
        if self._has_answer and (problem := _form_mismatch(output, self._expected)):
            return problem
        try:
            return self._check(output)
        except TaskFault as fault:
            self._check(answer := self.answer())  # If it can check the reference, the output is to blame.
            return _form_mismatch(output, answer) or f"the task's check fails on it: {fault.cause}"

    def write_mismatch(self, written: Any) -> str | None:
        """What is wrong with the tensors in `compared`, as the call left them."""
        if _form(written) != _form(self._written):
            return f"left {_form(written)} in its input, and should leave {_form(self._written)}"
        with running(self.task, self.case):
            self.restore()
            for index, got, wanted in zip(self.compared, written, self._written, strict=True):
                if problem := self.task.write_mismatch(self.case, self.data, index, got, wanted):
                    return f"the reference writes into input tensor {index}, and after this call {problem}"
        return None

    def less_exact_side(self, output: Any) -> str:
        """For a refused output, a sentence on whether it or the reference is further from the true result."""
        if self.task.trusted:
            return ""
        expected = self.answer()
        with running(self.task, self.case):
            self.restore()
            exact = rounding.in_float64(lambda: self.task.reference(self.data))
            with contextlib.suppress(torch.OutOfMemoryError):
                return rounding.less_exact_side(output, expected, exact)
        return ""

    def _check(self, output: Any) -> str | None:
        with running(self.task, self.case):
            self.restore()
            return self.task.mismatch(self.case, self.data, output, self._expected)

    def restore(self) -> None:
        """Undo what a reference that works in place has done."""
        for content, original in self._in_place:
            content.copy_(original)


@contextlib.contextmanager
def running(task: Task, case: Case) -> Iterator[None]:
    """The task's own code runs in here, one thread at a time. Its errors become a `TaskFault`."""
    with _task_runs:
        try:
            yield
        except (torch.OutOfMemoryError, TaskFault):
            raise
        except (Exception, SystemExit) as error:  # noqa: BLE001 - whatever a user's code raises
            raise task_errors.as_fault(task, case, error) from None


def _form_mismatch(output: Any, expected: Any) -> str | None:
    if _form(output) != _form(expected):
        return f"returned {_form(output)}, expected {_form(expected)}"
    return None


def _form(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_form, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key!r}: {_form(item)}" for key, item in value.items())) + "}"
    return "None" if value is None else f"a Python {type(value).__name__}"
