"""Reads `--args` and `--dim`. The first is Python's syntax for a call, with tensors as `bf16[B,1536]`."""

import ast
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...protocol import Json, UsageError
from .portable import Size

SHORT_NAMES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{"bf16": "bfloat16", "u8": "uint8", "fp8": "float8_e4m3fn", "f8": "float8_e4m3fn", "c64": "complex64"},
    **{"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"},
}
EXAMPLE = "as in --args 'bf16[B,1536], i64[B]<32000|-100, eps=1e-6'"
MAX_LENGTH = 10_000
MAX_RANK = 16
SPECIAL_SHARE = 0.1


@dataclass(eq=False)
class Described:
    """A tensor argument, in place of the tensor itself."""

    dtype: str
    shape: list[Size]
    values: Json = field(default_factory=dict)  # How to draw them: see `values.py`.
    layout: list[Any] | None = None  # None is contiguous.
    needs_grad: bool = True

    def to_spec(self, name: str) -> Json:
        return {
            "name": name,
            "dtype": self.dtype,
            "shape": self.shape,
            "layout": self.layout or [[axis, 0] for axis in reversed(range(len(self.shape)))],
            "values": self.values,
            "needs_grad": self.needs_grad and self.dtype in ("float16", "bfloat16", "float32", "float64"),
        }


def parse_args(text: str) -> tuple[list[Any], Json]:
    """The positional and the keyword arguments, with a `Described` for each tensor."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"--args has over {MAX_LENGTH:,} characters. Use evolve.optimize with examples.")
    try:
        with_scalars = re.sub(r"(?<=\w)\[\s*\]", "[()]", text)
        call = ast.parse(f"f({with_scalars}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it nests too deeply")
        raise UsageError(
            f"--args cannot be read: {cause}. List the arguments between commas, {EXAMPLE}."
        ) from None
    if not (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Name)
        and all(each.arg for each in call.keywords)
    ):
        raise UsageError(f"--args is not a list of arguments. Write it {EXAMPLE}.")
    keywords = {str(each.arg): _value(each.value) for each in call.keywords}
    if len(keywords) < len(call.keywords):
        raise UsageError("--args gives a keyword twice. Give each once.")
    return [_value(node) for node in call.args], keywords


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Subscript():
            tensor = _tensor(node)
            if tensor.dtype != "bool" and not _is_inexact(tensor):
                raise _bad(
                    node, "is a tensor of integers, and needs a bound on its values, as in i64[B]<32000"
                )
            return tensor
        case ast.Compare(ast.Subscript() as subscript, [ast.Lt()], [bound]):
            return _bounded(_tensor(subscript), bound, node)
        case ast.Tuple(items) | ast.List(items):
            return (tuple if isinstance(node, ast.Tuple) else list)(map(_value, items))
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {_value(key): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Name("inf"):
            return float("inf")
        case ast.UnaryOp(ast.USub(), ast.Name("inf")):
            return float("-inf")
        case ast.Name() | ast.Attribute() if _dtype(ast.unparse(node)):
            return getattr(torch, _dtype(ast.unparse(node)) or "")
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        raise _bad(
            node, f"is neither a tensor nor a plain literal. Quote a string, and write a tensor {EXAMPLE}"
        ) from None


def _tensor(node: ast.Subscript) -> Described:
    if not (dtype := _dtype(name := ast.unparse(node.value))):
        nearest = difflib.get_close_matches(
            name.lower(), [*SHORT_NAMES, *SHORT_NAMES.values(), "bool"], 1, 0
        )[0]
        raise _bad(node, f"has no dtype that torch knows. Did you mean {nearest}?")
    if not re.fullmatch(
        r"bool|b?float(16|32|64)|float8_e[45]\w+|int(8|16|32|64)|uint8|complex(64|128)", dtype
    ):
        raise _bad(node, "has a dtype whose values cannot be drawn. Pass its bits as u8, and view them")
    sizes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    if len(sizes) > MAX_RANK:
        raise _bad(node, f"has over {MAX_RANK} dimensions. Merge some")
    return Described(dtype, [_size(size) for size in sizes])


def _dtype(name: str) -> str | None:
    name = name.removeprefix("torch.").lower()
    found = getattr(torch, SHORT_NAMES.get(name, name), None)
    return str(found).removeprefix("torch.") if isinstance(found, torch.dtype) else None


def _is_inexact(tensor: Described) -> bool:
    return "float" in tensor.dtype or "complex" in tensor.dtype


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(int(size)) if size > 0 and size is not True:
            return size
        case ast.Name(name):
            return [name, 1, 0]
        case ast.BinOp(left, ast.Mult() | ast.Add() as operation, right):
            a, b = sorted((_size(left), _size(right)), key=lambda size: isinstance(size, int))
            is_product = isinstance(operation, ast.Mult)
            if isinstance(a, int) and isinstance(b, int):
                return a * b if is_product else a + b
            if not isinstance(a, int) and isinstance(b, int):
                return [a[0], a[1] * b, a[2] * b] if is_product else [a[0], a[1], a[2] + b]
    raise _bad(node, "is no size. Give a whole number above 0, or a dimension such as B, 2*B or B+1")


def _bounded(tensor: Described, bound: ast.expr, whole: ast.expr) -> Described:
    if tensor.dtype == "bool" or _is_inexact(tensor):
        raise _bad(whole, "has a bound, which only a tensor of integers takes. Leave it out")
    specials = []
    while isinstance(bound, ast.BinOp) and isinstance(bound.op, ast.BitOr):
        specials.append(_value(bound.right))
        bound = bound.left
    limits, below = torch.iinfo(getattr(torch, tensor.dtype)), _size(bound)
    extremes = [*specials, below - 1 if isinstance(below, int) else 0]
    if not all(type(n) is int and limits.min <= n <= limits.max for n in extremes):
        raise _bad(whole, f"has a bound or a special value that is no {tensor.dtype}")
    tensor.values = {
        "low": 0,
        "below": below,
        "specials": [[n, SPECIAL_SHARE] for n in specials],
        "stated": True,
    }
    return tensor


def _bad(node: ast.expr, cause: str) -> UsageError:
    return UsageError(f"In --args, `{ast.unparse(node)[:80]}` {cause}{'' if cause.endswith('?') else '.'}")


def parse_dims(texts: Sequence[str]) -> dict[str, Json]:
    """For each dimension, either the `sizes` that it takes or the `range` that it spans."""
    dims: dict[str, Json] = {}
    for text in (
        part for each in texts for part in re.split(r"[,;\s]\s*+(?=[^\W\d]\w*+\s*+=)", each.strip())
    ):
        found = re.fullmatch(
            r"(\w+)=(?:(\d{1,12})(?:\.\.\.?|-|:)(\d{1,12})|(\d{1,12}(?:,\d{1,12})*)),?", "".join(text.split())
        )
        if not found:
            raise UsageError(
                f"--dim cannot be {text[:80]!r}. Give a range as B=1..4096, or sizes as B=16,4096."
            )
        name, sizes = (
            found[1],
            [int(size) for size in (found[4].split(",") if found[4] else found.group(2, 3))],
        )
        if name in dims:
            raise UsageError(f"--dim gives {name} twice. Give it once, as a range or as a list of sizes.")
        if found[4] and re.search(r",0\d", found[4]):
            raise UsageError(
                f"--dim {text} may be one number or several. Write each size without a separator."
            )
        if min(sizes) < 1 or (found[2] and sizes[0] > sizes[1]):
            raise UsageError(f"--dim {text} needs sizes of 1 or more, and a range needs the smaller first.")
        dims[name] = {"range": sizes} if found[2] and sizes[0] < sizes[1] else {"sizes": sorted(set(sizes))}
    return dims


def check_dims(described: list[Described], dims: Json) -> None:
    in_shapes = {size[0] for each in described for size in each.shape if not isinstance(size, int)}
    in_bounds = {each.values["below"][0] for each in described if isinstance(each.values.get("below"), list)}
    for name in sorted((in_shapes | in_bounds) - dims.keys()):
        raise UsageError(
            f"--args uses the dimension {name}. Give its sizes, as in --dim {name}=1..4096 or {name}=16,4096."
        )
    for name in sorted(dims.keys() - in_shapes):
        if name not in in_bounds or len(dims[name].get("sizes", ())) != 1:
            raise UsageError(
                f"--dim gives {name}, which no shape in --args has. Use it there, or leave it out."
            )
