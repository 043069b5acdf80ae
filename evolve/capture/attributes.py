"""Finds the attributes that make no difference to a layer, such as its index or its model's config.

A task's module goes without them, so that the like layers of a model are one task, and share one kernel.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from ..evaluator.formats.function.embedding import is_literal
from ..evaluator.formats.function.portable import BOOKKEEPING, UNREAD, with_tensors


class Attributes:
    def __init__(self) -> None:
        self._read: dict[type, set[str]] = defaultdict(set)
        self._values: dict[tuple[type, str], set[str]] = defaultdict(set)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def read(module: torch.nn.Module, name: str) -> Any:
            self._read[type(module)].add(name)
            return object.__getattribute__(module, name)

        with mock.patch.object(torch.nn.Module, "__getattribute__", read):
            yield

    def compare(self, roots: Iterable[torch.nn.Module]) -> None:
        """Learn which attributes differ between the layers of one class."""
        for part in (part for root in roots for part in root.modules()):
            for name, value in self._unread(part):
                if is_literal(value):
                    self._values[type(part), name].add(repr(value))

    def without_idle_ones(self, module: torch.nn.Module) -> torch.nn.Module:
        """A shallow copy. A number that all of its class share stays, since a kernel may well want it."""
        twin = with_tensors(module, {})
        for part in twin.modules():
            for name, value in self._unread(part):
                if not is_literal(value) or len(self._values[type(part), name]) > 1:
                    vars(part)[name] = UNREAD
        return twin

    def _unread(self, module: torch.nn.Module) -> list[tuple[str, Any]]:
        return [
            (name, value)
            for name, value in vars(module).items()
            if not (
                name in BOOKKEEPING or name in self._read[type(module)] or isinstance(value, torch.Tensor)
            )
        ]
