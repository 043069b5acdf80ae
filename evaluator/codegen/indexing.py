"""Integer arithmetic on positions in tensors, simplified so that a chain of views costs nothing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import sympy

Size = Any  # An integer, or a sympy expression of the dimensions that vary.


@dataclass(frozen=True)
class Variable:
    """A value from 0 up to `extent`."""

    source: Hashable
    extent: Size


@dataclass(frozen=True)
class Digit:
    """`base // divisor % extent`."""

    base: Index
    divisor: Size
    extent: Size


Term = tuple[Variable | Digit, Size]
ONE = Variable("1", 2)  # Its coefficient is the constant.


@dataclass(frozen=True)
class Index:
    """A sum of terms. No coefficient is negative, so Triton's division agrees with Python's."""

    terms: frozenset[Term] = frozenset()

    @property
    def largest(self) -> Size:
        return sum((atom.extent - 1) * coefficient for atom, coefficient in self.terms)

    def is_below(self, bound: Size) -> bool:
        return bool(sympy.expand(bound - 1 - self.largest).is_nonnegative)


def constant(value: Size) -> Index:
    return _sum([(ONE, value)])


def variable(source: Hashable, extent: Size) -> Index:
    return _sum([(Variable(source, extent), 1)])


def contiguous(shape: Sequence[Size]) -> list[Size]:
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def product(sizes: Iterable[Size]) -> Size:
    return sympy.expand(sympy.prod(sizes))


def unflatten(offset: Index, shape: Sequence[Size], strides: Sequence[Size] | None = None) -> list[Index]:
    """The index of the element at this offset in a tensor that has no gaps."""
    axes = zip(strides or contiguous(shape), shape, strict=True)
    return [_sum([(Digit(offset, stride, size), 1)]) for stride, size in axes]


def flatten(index: Sequence[Index], strides: Sequence[Size], start: Size = 0) -> Index:
    """The offset of the element at this index."""
    scaled = (term for each, stride in zip(index, strides, strict=True) for term in _scaled(each, stride))
    before, offset = None, _sum([(ONE, start), *scaled])
    while offset != before:
        before = offset
        terms = _merged(offset).terms
        offset = _sum(term for atom, factor in terms for term in _scaled(_simplified(atom), factor))
    return offset


def _sum(terms: Iterable[Term]) -> Index:
    total: dict[Variable | Digit, Size] = {}
    for atom, coefficient in terms:
        total[atom] = sympy.expand(total.get(atom, 0) + coefficient)
    return Index(
        frozenset((atom, factor) for atom, factor in total.items() if factor != 0 and atom.extent != 1)
    )


def _scaled(index: Index, factor: Size) -> list[Term]:
    return [(atom, coefficient * factor) for atom, coefficient in index.terms]


def _merged(index: Index) -> Index:
    """Join neighbouring digits of one number, as `n % 8 + 8 * (n // 8 % 4)` is `n % 32`."""
    digits = [(atom, factor) for atom, factor in index.terms if isinstance(atom, Digit)]
    for (low, step), (high, leap) in permutations(digits, 2):
        expected = low.base, product([low.divisor, low.extent]), product([step, low.extent])
        if (high.base, high.divisor, leap) == expected:
            joined = Digit(low.base, low.divisor, product([low.extent, high.extent]))
            return _merged(_sum([*index.terms - {(low, step), (high, leap)}, (joined, step)]))
    return index


def _simplified(atom: Variable | Digit) -> Index:
    if isinstance(atom, Variable):
        return _sum([(atom, 1)])
    divisor, extent = atom.divisor, atom.extent
    _, base = _split(atom.base, period := divisor * extent)
    if base.is_below(divisor):
        return Index()
    if divisor == 1 and base.is_below(extent):
        return base
    match list(base.terms):
        case [(Digit() as inner, 1)] if _quotient(inner.extent, period):
            return _simplified(Digit(inner.base, product([inner.divisor, divisor]), extent))
    for factor in {divisor, *(coefficient for _, coefficient in base.terms)} - {1}:
        high, low = _split(base, factor)
        if (rest := _quotient(divisor, factor)) and low.is_below(factor):
            return _simplified(Digit(high, rest, extent))
    return _sum([(Digit(base, divisor, extent), 1)])


def _split(index: Index, factor: Size) -> tuple[Index, Index]:
    """`high` and `low`, where the index is `high * factor + low`."""
    terms = [(atom, coefficient, _quotient(coefficient, factor)) for atom, coefficient in index.terms]
    high = _sum((atom, quotient) for atom, _, quotient in terms if quotient)
    return high, _sum((atom, coefficient) for atom, coefficient, quotient in terms if not quotient)


def _quotient(size: Size, factor: Size) -> Size | None:
    """None unless the division is sure to be exact."""
    ratio = sympy.sympify(size) / factor
    ratio = ratio if ratio.is_number else sympy.cancel(ratio)
    return ratio if ratio.is_integer else None
