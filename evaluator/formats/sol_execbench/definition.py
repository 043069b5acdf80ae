"""A definition: the axes, the inputs and outputs, and the reference."""

import ast
import keyword
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...protocol import UsageError
from .. import sources
from . import documents
from .documents import fault

MAX_SIZE = 1 << 48
MAX_EXPRESSION = 500
Size = Annotated[int, Meta(ge=0, le=MAX_SIZE)]
Text = Annotated[str, Meta(min_length=1)]
# Each dtype's name in a safetensors file, and its bytes. Both names of float4 mean pairs that share a byte.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float4_e2m1": ("F4", 1),
    "float4_e2m1fn_x2": ("F4", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "bool": ("BOOL", 1),
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: float(base) ** exponent,  # A float overflows where an int would not end.
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


class Axis(Struct):
    type: Literal["const", "var", "expr"] | None = None  # If it is left out, the other keys show it.
    value: Size | None = None
    expression: Annotated[str, Meta(min_length=1, max_length=MAX_EXPRESSION)] | None = None
    description: str | None = None

    def __post_init__(self) -> None:
        self.type = self.type or ("const" if self.value is not None else "expr" if self.expression else "var")
        if (needed := {"const": "value", "expr": "expression"}.get(self.type)) and getattr(
            self, needed
        ) is None:
            raise ValueError(f"An axis of the type {self.type} needs the key `{needed}`")


class Operand(Struct):
    """An input or an output."""

    shape: list[Text] | None  # Names of axes, or numbers as text. A Python scalar has None.
    dtype: str
    description: str | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"The dtype {self.dtype[:20]!r} is none of {', '.join(DTYPES)}")

    @property
    def torch_dtype(self) -> str:
        return "float4_e2m1fn_x2" if self.dtype == "float4_e2m1" else self.dtype

    @property
    def is_index(self) -> bool:
        """As a rule. Random values of such a tensor are seldom valid."""
        return self.shape is not None and self.dtype in ("int32", "int64")

    def shape_at(self, axes: Mapping[str, int]) -> list[int]:
        return [int(axis) if _is_number(axis) else axes[axis] for axis in self.shape or ()]


class Definition(Struct):
    name: Text
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: Annotated[dict[str, Operand], Meta(min_length=1)]
    reference: Text
    op_type: str | None = None
    description: str | None = None
    constraints: list[str] | None = None  # Neither project's evaluator enforces them.
    custom_inputs_entrypoint: str | None = None

    @property
    def variables(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.type == "var"]

    def resolve(self, given: Mapping[str, int], where: str) -> dict[str, int]:
        """Every axis's size in one workload. A derived axis may use those that are derived before it."""
        sizes = {name: axis.value or 0 for name, axis in self.axes.items() if axis.type == "const"} | {
            **given
        }
        for name, axis in self.axes.items():
            if axis.type == "expr":
                sizes[name] = _derive(name, str(axis.expression), sizes, where)
        for operand in (*self.inputs.values(), *self.outputs.values()):
            for name in operand.shape or ():
                if name not in sizes and not _is_number(name):
                    raise fault(where, "axes", f"the variable axis {name} has no size", "Give it one.")
        return sizes


def read(path: Path) -> Definition:
    document, where = documents.parse(sources.text(path), str(path)), str(path)
    if isinstance(document, dict) and "sources" in document and "axes" not in document:
        raise UsageError(f"{path} is a solution. Give --task the definition that it solves.")
    for key, kind in (("axes", Axis), ("inputs", Operand), ("outputs", Operand)):
        documents.check_entries(document, key, kind, where)
    definition = documents.convert(document, Definition, where)
    _check_axes(definition, where)
    _check_operands(definition, where)
    _check_reference(definition, where)
    return definition


def _is_number(axis: str) -> bool:
    return axis.isascii() and axis.isdigit() and len(axis) < 15


def _check_axes(definition: Definition, where: str) -> None:
    known = {name for name, axis in definition.axes.items() if axis.type != "expr"}
    for name, axis in definition.axes.items():
        if axis.type != "expr":
            continue
        key = f"axes.{name}.expression"
        try:
            nodes = list(ast.walk(ast.parse(str(axis.expression).strip(), mode="eval").body))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise fault(where, key, "it is not an expression") from None
        for node in nodes:
            if isinstance(node, ast.Name) and node.id not in known:
                raise fault(
                    where, key, f"{node.id} is no constant or variable axis, and is not derived earlier"
                )
            is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
            if not (is_number or type(node) in (*OPERATORS, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load)):
                raise fault(where, key, "it may hold only numbers, axes, and + - * / // % **")
        known.add(name)


def _derive(name: str, expression: str, sizes: Mapping[str, int], where: str) -> int:
    def value(node: Any) -> Any:
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return OPERATORS[type(node.op)](value(node.operand))
        return sizes[node.id] if isinstance(node, ast.Name) else node.value

    try:
        size = value(ast.parse(expression.strip(), mode="eval").body)
    except KeyError as error:
        raise fault(where, "axes", f"the variable axis {error.args[0]} has no size", "Give it one.") from None
    except (ArithmeticError, TypeError, RecursionError):
        size = None
    if not (isinstance(size, int | float) and 0 <= size <= MAX_SIZE and size == int(size)):
        cause = f"with these sizes, {name} = {expression} is not a whole number from 0 to 2**48"
        raise fault(where, "axes", cause, "Fix the sizes, or the definition's expression.")
    return int(size)


def _check_operands(definition: Definition, where: str) -> None:
    for side, operands in (("inputs", definition.inputs), ("outputs", definition.outputs)):
        for name, operand in operands.items():
            key = f"{side}.{name}"
            if not name.isidentifier() or keyword.iskeyword(name):
                raise fault(where, key, "a Python parameter cannot have this name", "Rename it.")
            if side == "outputs" and name in definition.inputs:
                raise fault(where, key, "an input has this name too", "Rename one of them.")
            if side == "outputs" and operand.dtype.startswith("float4"):
                raise fault(
                    where, f"{key}.dtype", "torch cannot compare float4", "Return its bytes, as int8."
                )
            for axis in operand.shape or ():
                if axis not in definition.axes and not _is_number(axis):
                    raise fault(where, f"{key}.shape", f"there is no axis {axis[:60]!r}", "Add it to `axes`.")
    if all(operand.shape is None for operand in definition.inputs.values()):
        raise fault(where, "inputs", "none is a tensor, so there is nothing for a kernel to do")


def _check_reference(definition: Definition, where: str) -> None:
    module = sources.parse(definition.reference, f"{where}, at reference")
    functions = {node.name: node.args for node in module.body if isinstance(node, ast.FunctionDef)}
    if (generator := definition.custom_inputs_entrypoint) and generator not in functions:
        raise fault(
            where, "custom_inputs_entrypoint", f"the reference defines no function {generator[:60]!r}"
        )
    if not (run := functions.get("run")):
        raise fault(where, "reference", "it defines no function `run` at its top level")
    names, inputs = [each.arg for each in run.posonlyargs + run.args], list(definition.inputs)
    takes_them = len(names) - len(run.defaults) <= len(inputs) and (run.vararg or len(inputs) <= len(names))
    if not takes_them or any(
        name != given and name in inputs for name, given in zip(names, inputs, strict=False)
    ):
        cause = f"`run` takes ({', '.join(names)}), and would be called with ({', '.join(inputs)})"
        raise fault(where, "inputs", cause, "List its parameters, in their order.")
