"""What a kernel computes at one row and column, as a graph of Triton expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import sympy
import torch

from .graph import Buffer
from .indexing import ONE, Digit, Index, Size, Variable

TYPES = {  # The type that each dtype is computed in.
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), "tl.float32"),
    **{getattr(torch, name): f"tl.{name}" for name in ("int64", "int32", "int16", "int8", "uint8")},
    torch.bool: "tl.int1",
}


@dataclass(frozen=True)
class Node:
    text: str  # With a `{}` for each of `args`.
    args: tuple[Node, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.text, self.args))

    @cached_property
    def axes(self) -> frozenset[Node]:
        """Those of `ROW` and `COL` that it depends on."""
        own = frozenset([self] if self in (ROW, COL) else []).union(*(each.axes for each in self.args))
        return own - {COL} if isinstance(self, Reduce) else own

    @cached_property
    def passes(self) -> int:
        """How many passes over the row have to finish before it is known."""
        return max((each.passes for each in self.args), default=0) + isinstance(self, Reduce)


ROW, COL = Node("row"), Node("col")


@dataclass(frozen=True, kw_only=True)
class Load(Node):
    """`args` are the offset, and any conditions under which it is valid."""

    buffer: Buffer
    index: Index = field(compare=False)
    __hash__ = Node.__hash__


@dataclass(frozen=True, kw_only=True)
class Reduce(Node):
    """`text` is "sum", "max" or "min", and the one argument is reduced over the columns."""

    dtype: torch.dtype
    __hash__ = Node.__hash__


@dataclass(frozen=True, kw_only=True)
class Scalar(Node):
    """A number that depends on the sizes that vary, and so is an argument of the kernel."""

    size: Size
    __hash__ = Node.__hash__


def op(text: str, *args: Node) -> Node:
    return Node(text, args)


def literal(value: float) -> Node:
    return Node(repr(value) if math.isfinite(value) else f'float("{value}")')


def integer(size: Size) -> Node:
    return literal(int(size)) if sympy.sympify(size).is_number else Scalar(str(size), size=size)


def position(index: Index) -> Node:
    """The index as a value."""
    terms = [_term(atom, factor) for atom, factor in sorted(index.terms, key=_order)] or [literal(0)]
    return terms[0] if len(terms) == 1 else op(" + ".join(["{}"] * len(terms)), *terms)


def _order(term: tuple[Variable | Digit, Size]) -> tuple[int, str]:
    return -len(factor := str(term[1])), factor


def _term(atom: Variable | Digit, factor: Size) -> Node:
    if atom == ONE:
        return integer(factor)
    if isinstance(atom, Variable):
        assert isinstance(node := atom.source, Node)
    else:
        node = position(atom.base)
        if atom.divisor != 1:
            node = op("{} // {}", node, integer(atom.divisor))
        if not atom.base.is_below(atom.divisor * atom.extent):
            node = op("{} % {}", node, integer(atom.extent))
    return node if factor == 1 else op("{} * {}", node, integer(factor))


def walk(roots: Iterable[Node], into_reductions: bool = True) -> list[Node]:
    """Each node once, after its arguments."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for each in node.args if into_reductions or not isinstance(node, Reduce) else ():
                visit(each)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


def only_where(condition: Node, root: Node) -> Node:
    """The same value, with its loads masked off where the condition is false."""
    masked: dict[Node, Node] = {}
    for node in walk([root], into_reductions=False):
        if isinstance(node, Reduce):
            masked[node] = node
        else:
            args = [masked[each] for each in node.args] + [condition] * isinstance(node, Load)
            masked[node] = replace(node, args=tuple(args))
    return masked[root]
