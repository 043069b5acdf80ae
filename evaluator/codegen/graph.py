"""Traced code as data: its tensors, how each element is computed, and the calls that stay with PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.utils._pytree import tree_leaves

from .indexing import Index, Size, product, unflatten

if TYPE_CHECKING:
    from .expressions import Node
    from .fusion import Reader

Compute = Callable[["Reader", list[Index]], "Node"]


class Unsupported(Exception):
    """The message says what no generated program can do."""


@dataclass(frozen=True)
class Space:
    """A reduction's operand as a matrix, each row of which is reduced to one value."""

    shape: tuple[Size, ...]
    reduced: tuple[int, ...]

    @property
    def kept_sizes(self) -> list[Size]:
        return [size for axis, size in enumerate(self.shape) if axis not in self.reduced]

    @property
    def reduced_sizes(self) -> list[Size]:
        return [self.shape[axis] for axis in self.reduced]

    @property
    def rows(self) -> Size:
        return product(self.kept_sizes)

    @property
    def cols(self) -> Size:
        return product(self.reduced_sizes)

    def index(self, row: Index, col: Index) -> list[Index]:
        kept, reduced = iter(unflatten(row, self.kept_sizes)), iter(unflatten(col, self.reduced_sizes))
        return [next(reduced if axis in self.reduced else kept) for axis in range(len(self.shape))]


@dataclass(eq=False)
class Buffer:
    """The memory of an input or of a result. A computed one is allocated only if fusion cannot avoid it."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    compute: Compute | None = None
    operands: Sequence[View] = ()
    space: Space | None = None  # If it is a reduction.

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def whole(self) -> View:
        return View(self, self.shape, self.strides, 0)


@dataclass(frozen=True)
class View:
    """A tensor."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


@dataclass(frozen=True)
class LibraryCall:
    op: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Graph:
    hints: dict[Size, int]  # For each dimension that varies, the size to choose block sizes for.
    inputs: list[Buffer] = field(default_factory=list)
    calls: list[LibraryCall] = field(default_factory=list)
    result: Any = None
    guards: list[Size] = field(default_factory=list)  # What the trace assumed of the sizes.

    def hint(self, size: Size) -> int:
        return int(sympy.sympify(size).subs(self.hints))


def views(tree: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]
