"""One secret input with its answer. This lives in the judge alone."""

from __future__ import annotations

import secrets
from typing import Any

import torch

from .layout import POISON, Layout
from .task import Case, Task


class Trial:
    def __init__(self, task: Task, case: Case) -> None:
        self.task, self.case = task, case
        self._data = task.generate(case, secrets.randbits(63))
        self._expected = task.reference(self._data)
        inputs, answer = Layout(task.device), Layout(task.device)
        self.tree = inputs.add(self._data)
        answer.add(self._expected)
        self.size = inputs.end
        self.arena_size = inputs.end + 2 * answer.end + (1 << 16)  # Room to see a wrong dtype or shape.
        self._inputs = [place for index, place in enumerate(inputs.placed) if index not in task.outputs]
        starts = [offset for offset, _ in inputs.placed] + [inputs.end]
        self._guards = [
            (at + len(part), end) for (at, part), end in zip(inputs.placed, starts[1:], strict=True)
        ]

    def stage(self, arena: torch.Tensor) -> None:
        """Write the input, with poison in the output buffers and all round."""
        end = 0
        for offset, content in self._inputs:
            arena[end:offset].fill_(POISON)
            end = offset + len(content)
            arena[offset:end].copy_(content)
        arena[end : self.size].fill_(POISON)

    def input_changed(self, arena: torch.Tensor) -> bool:
        return not all(_same(arena[at : at + len(content)], content) for at, content in self._inputs)

    def guard_changed(self, arena: torch.Tensor) -> bool:
        return bool(torch.cat([arena[start:end] for start, end in self._guards]).ne(POISON).any())

    def mismatch(self, output: Any) -> str | None:
        return _form_mismatch(output, self._expected) or self.task.mismatch(
            self.case, self._data, output, self._expected
        )


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Eight bytes at a time where that is possible, which is several times as fast."""
    split = 0 if int(b.storage_offset()) % 8 else len(b) // 8 * 8
    words = not split or torch.equal(a[:split].view(torch.int64), b[:split].view(torch.int64))
    return words and (split == len(b) or torch.equal(a[split:], b[split:]))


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
