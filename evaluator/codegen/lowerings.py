"""How one element of each primitive's result is computed. PyTorch decomposes other operators into these.

A lowering takes the result's buffer and the operator's arguments, and raises `Unsupported` if it cannot help.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch

from . import indexing
from .expressions import COL, TYPES, Node, integer, literal, only_where, op, position
from .fusion import Reader
from .graph import Buffer, Compute, Space, Unsupported, View
from .indexing import Index, Size

MAX_UNROLLED_POWER = 4
LIBDEVICE = (
    "expm1",
    "log1p",
    "log10",
    "tan",
    "tanh",
    "sinh",
    "cosh",
    "asin",
    "acos",
    "atan",
    "erfc",
    "trunc",
)
ARITHMETIC = {
    **{name: f"tl.{name}({{}})" for name in ("exp2", "log", "log2", "sqrt", "rsqrt", "erf")},
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "ceil")},
    **{name: f"libdevice.{name}({{}})" for name in (*LIBDEVICE, "sin", "cos")},
    "exp": f"tl.exp2({{}} * {math.log2(math.e)})",  # `tl.exp` spends three more instructions on denormals.
    "round": "libdevice.rint({})",
    "reciprocal": "1.0 / {}",
    "neg": "-{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "maximum": "_max({}, {})",
    "minimum": "_min({}, {})",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LOGIC = {
    **{name: f"{{}} {sign} {{}}" for name, sign in COMPARISONS.items()},
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_not": "~{}",
    "where": "tl.where({}, {}, {})",
}


def _broadcast(read: Reader, view: View, index: list[Index]) -> Node:
    own = zip(index[len(index) - len(view.shape) :], view.shape, strict=True)
    return read(view, [Index() if size == 1 else each for each, size in own])


def _constant(value: Any, dtype: torch.dtype) -> Node:
    if isinstance(value, sympy.Expr) and not value.is_number:
        number = integer(value)
    else:
        number = literal(float(value) if dtype.is_floating_point else int(value))
    return op(f"tl.full([], {{}}, {TYPES[dtype]})", number)


def _pointwise(text: str, result: Buffer, *args: Any) -> Compute:
    dtype = [each for each in args if isinstance(each, View)][-1].buffer.dtype
    return lambda read, index: op(
        text,
        *(
            _broadcast(read, each, index) if isinstance(each, View) else _constant(each, dtype)
            for each in args
        ),
    )


def _arithmetic(text: str, result: Buffer, *args: Any) -> Compute:
    if result.dtype == torch.bool:
        raise Unsupported("arithmetic on booleans")
    return _pointwise(text, result, *args)


def _divide(result: Buffer, *args: Any) -> Compute:
    """Where a whole row has one divisor, its reciprocal is taken once."""
    divide = _arithmetic("{} / {}" if result.dtype.is_floating_point else "{} // {}", result, *args)

    def compute(read: Reader, index: list[Index]) -> Node:
        top, bottom = (quotient := divide(read, index)).args
        is_shared = result.dtype.is_floating_point and COL in top.axes - bottom.axes
        return op("{} * {}", top, op("1.0 / {}", bottom)) if is_shared else quotient

    return compute


def _power(result: Buffer, base: Any, exponent: Any) -> Compute:
    if exponent in range(1, MAX_UNROLLED_POWER + 1):
        return _arithmetic(" * ".join(["{0}"] * int(exponent)), result, base)
    if not result.dtype.is_floating_point:
        raise Unsupported("a power of integers")
    return _pointwise("libdevice.pow({}, {})", result, base, exponent)


def copy(result: Buffer, source: View, *_: Any, **__: Any) -> Compute:
    """A cast between floats does not round, so a value keeps float32's precision until it is stored."""
    if TYPES[source.buffer.dtype] == TYPES[result.dtype]:
        return lambda read, index: _broadcast(read, source, index)
    return _pointwise(f"{{}}.to({TYPES[result.dtype]})", result, source)


def _full(result: Buffer, value: Any) -> Compute:
    return lambda read, index: _constant(value, result.dtype)


def _iota(result: Buffer, length: Size, *, start: Size, step: Size, **_: Any) -> Compute:
    first, stride = _constant(start, result.dtype), _constant(step, result.dtype)
    text = f"({{}} + {{}} * {{}}).to({TYPES[result.dtype]})"
    return lambda read, index: op(text, first, stride, position(indexing.flatten(index, [1])))


def _at(read: Reader, source: View, index: Sequence[Index], places: Mapping[int, Node]) -> tuple[Node, Node]:
    """Whether the `places` lie within their axes, and the element there, which is read only if they do."""
    moved, tests = list(index), []
    for axis, place in places.items():
        moved[axis] = indexing.variable(place, source.shape[axis])
        tests.append(op("({0} >= 0) & ({0} < {1})", place, integer(source.shape[axis])))
    inside = reduce(partial(op, "{} & {}"), tests)
    return inside, only_where(inside, read(source, moved))


def _from(start: Size, index: Index) -> Node:
    return op("{} - {}", position(indexing.flatten([index], [1])), _constant(start, torch.int32))


def _cat(result: Buffer, parts: Sequence[View], dim: int) -> Compute:
    def compute(read: Reader, index: list[Index]) -> Node:
        start, value = 0, None
        for part in parts:
            inside, element = _at(read, part, index, {dim: _from(start, index[dim])})
            value = op("tl.where({}, {}, {})", inside, element, value) if value else element
            start += part.shape[dim]
        assert value
        return value

    return compute


def _pad(result: Buffer, source: View, widths: Sequence[Size], value: float = 0) -> Compute:
    def compute(read: Reader, index: list[Index]) -> Node:
        places = {-axis: _from(width, index[-axis]) for axis, width in enumerate(widths[::2], 1)}
        return op("tl.where({}, {}, {})", *_at(read, source, index, places), _constant(value, result.dtype))

    return compute


def _gather(result: Buffer, source: View, dim: int, places: View, **_: Any) -> Compute:
    if not (source.shape and places.shape):
        raise Unsupported("a gather with no axis")
    return lambda read, index: _at(read, source, index, {dim: read(places, index)})[1]


def _embedding(result: Buffer, table: View, places: View, *_: Any) -> Compute:
    return lambda read, index: _at(read, table, [Index(), index[-1]], {0: read(places, index[:-1])})[1]


def _index(result: Buffer, source: View, selectors: Sequence[View | None]) -> Compute:
    """Indexing by one tensor of integers, in which a negative one counts from the end."""
    *skipped, places = selectors
    if any(skipped) or not places or places.buffer.dtype not in (torch.int64, torch.int32):
        raise Unsupported("indexing by a mask, or by several tensors")
    axis, end = len(skipped), len(skipped) + len(places.shape)

    def compute(read: Reader, index: list[Index]) -> Node:
        given, size = read(places, index[axis:end]), integer(source.shape[axis])
        place = op("tl.where({0} < 0, {0} + {1}, {0})", given, size)
        return _at(read, source, [*index[:axis], Index(), *index[end:]], {axis: place})[1]

    return compute


def _space(result: Buffer, source: View, dims: Sequence[int]) -> Space:
    if result.dtype == torch.bool or not dims:
        raise Unsupported("a reduction of booleans, or over no axis")
    result.space = Space(source.shape, tuple(sorted(dims)))
    return result.space


def _reduction(kind: str, result: Buffer, source: View, dims: Sequence[int], **_: Any) -> Compute:
    space = _space(result, source, dims)
    return lambda read, index: read.reduce(kind, result.dtype, read(source, read.across(space, index)))


def _variance(result: Buffer, source: View, dims: Sequence[int], correction: float = 1, **_: Any) -> Compute:
    """Squares are summed about the mean, or in a single pass about a typical element, so little cancels."""
    space = _space(result, source, dims)
    count, lost = _constant(space.cols, result.dtype), _constant(correction, result.dtype)

    def compute(read: Reader, index: list[Index]) -> Node:
        element = read(source, read.across(space, index))
        centre = mean = op("{} / {}", read.reduce("sum", result.dtype, element), count)
        if read.in_few_passes:  # The median of three is not thrown off by an outlier.
            cols = (indexing.constant(col) for col in (0, space.cols // 2, space.cols - 1))
            samples = (read(source, space.index(read.row, col)) for col in cols)
            centre = op("_max(_min({0}, {1}), _min(_max({0}, {1}), {2}))", *samples)
        squares = read.reduce("sum", result.dtype, op("{0} * {0}", op("{} - {}", element, centre)))
        if read.in_few_passes:
            squares = op("_max({0} - {1} * {2} * {2}, 0.0)", squares, count, op("{} - {}", mean, centre))
        return op("{} / ({} - {})", squares, count, lost)

    return compute


LOWERINGS: dict[str, Callable[..., Compute]] = {
    **{f"prims.{name}.default": partial(_arithmetic, text) for name, text in ARITHMETIC.items()},
    **{f"prims.{name}.default": partial(_pointwise, text) for name, text in LOGIC.items()},
    "prims.div.default": _divide,
    "prims.pow.default": _power,
    "prims.convert_element_type.default": copy,
    "aten._to_copy.default": copy,
    "aten.clone.default": copy,
    "aten.copy.default": lambda result, target, source, *_: copy(result, source),
    "aten.full.default": lambda result, shape, value, **_: _full(result, value),
    "aten.full_like.default": lambda result, like, value, **_: _full(result, value),
    "aten.fill.Scalar": lambda result, like, value: _full(result, value),
    "aten.scalar_tensor.default": lambda result, value, **_: _full(result, value),
    "aten.zeros_like.default": lambda result, *_, **__: _full(result, 0),
    "aten.ones_like.default": lambda result, *_, **__: _full(result, 1),
    "aten.empty.memory_format": lambda result, *_, **__: _full(result, 0),
    "prims.iota.default": _iota,
    "prims.cat.default": _cat,
    "aten.constant_pad_nd.default": _pad,
    "aten.gather.default": _gather,
    "aten.embedding.default": _embedding,
    "aten.index.Tensor": _index,
    "prims.sum.default": partial(_reduction, "sum"),
    "prims.amax.default": partial(_reduction, "max"),
    "prims.amin.default": partial(_reduction, "min"),
    "prims.var.default": _variance,
}
