"""Groups a graph into kernels. A value is written to memory only where one kernel cannot compute its user."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from .expressions import COL, ROW, TYPES, Load, Node, Reduce, op, position
from .graph import Buffer, Graph, LibraryCall, Space, View, views
from .indexing import Index, contiguous, flatten, product, unflatten, variable

Store = tuple[Buffer, Node, Node]  # With the offset, and the value.


class DoesNotFit(Exception):
    """A kernel would need the reduction of another row than the one that it holds."""


class Reader:
    """Gives the expression for an element of a tensor, within one kernel."""

    def __init__(self, space: Space, stored: Collection[Buffer], in_few_passes: bool) -> None:
        self.space, self.stored, self.in_few_passes = space, stored, in_few_passes
        self.row, self.col = variable(ROW, space.rows), variable(COL, space.cols)
        self._known: dict[tuple[Buffer, Index], Node] = {}

    def __call__(self, view: View, index: Sequence[Index]) -> Node:
        key = buffer, offset = view.buffer, flatten(index, view.strides, view.offset)
        if key not in self._known:
            if buffer.compute and buffer not in self.stored:
                self._known[key] = buffer.compute(self, unflatten(offset, buffer.shape, buffer.strides))
            else:
                load = Load("load", (position(offset),), buffer=buffer, index=offset)
                self._known[key] = op(f"{{}}.to({TYPES[buffer.dtype]})", load)
        return self._known[key]

    def across(self, space: Space, index: Sequence[Index]) -> list[Index]:
        """The index of the operand's elements, for the reduction whose result is wanted at `index`."""
        if space.cols != self.space.cols or flatten(index, contiguous(space.kept_sizes)) != self.row:
            raise DoesNotFit
        return space.index(self.row, self.col)

    def reduce(self, kind: str, dtype: torch.dtype, element: Node) -> Node:
        return Reduce(kind, (element,), dtype=dtype)

    def store(self, target: Buffer) -> Store:
        """A kernel writes a value for each of its rows, or one for each of its elements."""
        if target.size == self.space.rows:
            offset = self.row
        elif target.size == product(self.space.shape):
            offset = flatten(self.space.index(self.row, self.col), contiguous(self.space.shape))
        else:
            raise DoesNotFit
        if (
            self.space.reduced
        ):  # The target's axes are either in the operand's order, or in that of its memory.
            with suppress(DoesNotFit):
                return self._store_at(target, unflatten(offset, target.shape))
        return self._store_at(target, unflatten(offset, target.shape, target.strides))

    def _store_at(self, target: Buffer, index: Sequence[Index]) -> Store:
        return target, position(flatten(index, target.strides)), self(target.whole, index)


@dataclass(frozen=True)
class Fusion:
    """One kernel. A pointwise one has a row for each element."""

    space: Space
    targets: tuple[Buffer, ...]
    stored: frozenset[Buffer]

    def stores(self, in_few_passes: bool = False) -> list[Store]:
        return list(map(Reader(self.space, self.stored, in_few_passes).store, self.targets))

    def fits(self) -> bool:
        with suppress(DoesNotFit):
            return bool(self.stores())
        return False


def schedule(graph: Graph) -> list[Fusion | LibraryCall]:
    """The steps of the program, in order."""
    stored: set[Buffer] = set()
    steps: list[Fusion | LibraryCall] = []
    for call in graph.calls:
        steps += [*_fusions(views([call.args, call.kwargs]), stored), call]
    return [*steps, *_fusions(views(graph.result), stored)]


def _fusions(needed: Sequence[View], stored: set[Buffer]) -> Iterator[Fusion]:
    """The kernels that write these tensors. The longest chain goes first, and takes others along."""
    buffers = dict.fromkeys(view.buffer for view in needed if view.buffer.compute)
    for target in _longest_first(buffers, stored):
        while target not in stored:
            fusion = _largest_that_fits(target, stored)
            for other in (each for each in buffers if each not in stored and each not in fusion.targets):
                if (wider := replace(fusion, targets=(*fusion.targets, other))).fits():
                    fusion = wider
            stored.update(fusion.targets)
            yield fusion


def _largest_that_fits(target: Buffer, stored: set[Buffer]) -> Fusion:
    """The kernel for the target, or else for as much on the way to it as one reduction's kernel can do."""
    for buffer in _longest_first(_pending(target, stored), stored):
        for space in dict.fromkeys(each.space for each in reversed(_pending(buffer, stored)) if each.space):
            if (fusion := Fusion(space, (buffer,), frozenset(stored))).fits():
                return fusion
    return Fusion(Space((target.size,), ()), (target,), frozenset(stored))


def _longest_first(buffers: Iterable[Buffer], stored: set[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda each: -len(_pending(each, stored)))


def _pending(target: Buffer, stored: set[Buffer]) -> list[Buffer]:
    """The values that are not in memory and lead to the target, each after its operands."""
    found: dict[Buffer, None] = {}

    def visit(buffer: Buffer) -> None:
        if buffer.compute and buffer not in stored and buffer not in found:
            for operand in buffer.operands:
                visit(operand.buffer)
            found[buffer] = None

    visit(target)
    return list(found)
