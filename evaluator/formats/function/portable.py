"""Describes a call and a module, so that two can be compared. An exported op holds a copy of this file."""

import ast
import copy
import dis
import enum
import hashlib
import importlib.util
import inspect
import math
import textwrap
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

Tree = tuple[Any, ...]  # A value with its tensors taken out, as (kind, contents).
Size = int | Sequence[Any]  # A number, or (dimension, factor, offset).
SCALARS = {type(None): "none", bool: "bool", int: "int", float: "float", str: "str"}
BOOKKEEPING = frozenset([*vars(torch.nn.Module()), "_is_torch_compile", "_compiled_call_impl"])
SHARDING = ("_is_fsdp_managed_module", "_fsdp_use_orig_params", "__composable_api_")  # FSDP adds such names.
UNREAD = "<not read>"  # Takes the place of an attribute that a module's code was not seen to read.


def evaluate(text: str) -> Any:
    """A literal that `repr` wrote, which may hold `inf` or `nan`."""

    class Specials(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant({"inf": math.inf, "nan": math.nan}[node.id])

    return ast.literal_eval(Specials().visit(ast.parse(text, mode="eval")))


def flatten(value: Any, tensors: list[torch.Tensor]) -> Tree:
    """Append the value's tensors to `tensors`, and return the rest of it."""
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        tensors.append(value)
        return ("tensor", None)
    if kind is tuple or kind is list:
        return ("tuple" if kind is tuple else "list", tuple([flatten(item, tensors) for item in value]))
    if kind is dict:
        return ("dict", tuple([(key, flatten(item, tensors)) for key, item in value.items()]))
    if kind in SCALARS:
        return (SCALARS[kind], value)
    if kind is torch.dtype:
        return ("dtype", str(value).removeprefix("torch."))
    return ("unsupported", kind.__name__)


def unflatten(tree: Tree, tensors: Iterator[torch.Tensor]) -> Any:
    kind, contents = tree
    if kind == "tensor":
        return next(tensors)
    if kind == "tuple" or kind == "list":
        items = [unflatten(item, tensors) for item in contents]
        return tuple(items) if kind == "tuple" else items
    if kind == "dict":
        return {key: unflatten(item, tensors) for key, item in contents}
    return getattr(torch, contents) if kind == "dtype" else contents


def flatten_result(value: Any, tensors: list[torch.Tensor]) -> Tree:
    """As `flatten`, but a named tuple counts as a plain one, and a fake tensor as a real one."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor", None)
    if isinstance(value, tuple | list):
        return (
            "list" if isinstance(value, list) else "tuple",
            tuple([flatten_result(x, tensors) for x in value]),
        )
    if type(value) is dict:
        return ("dict", tuple([(key, flatten_result(value[key], tensors)) for key in sorted(value)]))
    return ("none", None) if value is None else ("unsupported", type(value).__name__)


def describe(module: torch.nn.Module) -> Tree:
    """Everything about a module that can change what it computes, apart from the contents of its tensors."""
    held, fields = (module._parameters, module._buffers), vars(module)
    attributes = [name for name in fields if not (name in BOOKKEEPING or name.startswith(SHARDING))]
    return (
        type(module).__qualname__,
        module.training,
        tuple([name for table in held for name in table if table[name] is not None]),
        tuple([(name, _attribute(fields[name])) for name in attributes if name not in module._parameters]),
        tuple(
            [
                (name, has_hooks(each), describe(each))
                for name, each in module._modules.items()
                if each is not None
            ]
        ),
    )


def methods_digest(module: torch.nn.Module) -> str:
    """Of the methods of its classes, other than torch's. A notebook can define a class again."""
    classes = dict.fromkeys(base for part in module.modules() for base in type(part).__mro__)
    own = (each for each in classes if each.__module__.partition(".")[0] not in ("torch", "builtins"))
    members = (member for each in own for name, member in vars(each).items() if not name.startswith("__"))
    return functions_digest(getattr(member, "__func__", member) for member in members)


def functions_digest(functions: Iterable[Any]) -> str:
    """Of their source, and of the functions and the constants that they take from their own files."""
    found, reached = set[tuple[str, str]](), [each for each in functions if inspect.isfunction(each)]
    for function in map(inspect.unwrap, reached):  # The list grows as it is read.
        if not inspect.isfunction(function):
            continue
        try:
            text = digest(textwrap.dedent(inspect.getsource(function)), [function.__name__])
        except (OSError, SyntaxError):
            text = function.__code__.co_code.hex()
        found.add((function.__qualname__, text))
        for name in _global_names(function.__code__):
            value = function.__globals__.get(name, ...)
            if type(value) in SCALARS and not name.startswith("__"):
                found.add((name, repr(value)))
            elif inspect.isfunction(value) and value.__module__ == function.__module__:
                reached += [value] * (value not in reached)
    return hashlib.sha256(repr(sorted(found)).encode()).hexdigest()[:16]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _attribute(value: Any, depth: int = 4) -> Any:
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, torch.dtype | enum.Enum):
        return str(value)
    if depth and isinstance(value, tuple | list):
        return tuple([_attribute(item, depth - 1) for item in value])
    if depth and not callable(value) and isinstance(fields := getattr(value, "__dict__", value), dict):
        return tuple([(str(key), _attribute(item, depth - 1)) for key, item in fields.items()])
    return getattr(value, "__qualname__", type(value).__qualname__)


def with_tensors(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> torch.nn.Module:
    """A shallow copy of the module that holds these tensors, by their dotted names."""
    twin = copy.copy(module)
    twin._parameters, twin._buffers, twin._modules = dict(module._parameters), dict(module._buffers), {}
    for name, child in module._modules.items():
        inner = {
            path.partition(".")[2]: each for path, each in tensors.items() if path.startswith(f"{name}.")
        }
        twin._modules[name] = None if child is None else with_tensors(child, inner)
    for name, tensor in tensors.items():
        if "." not in name:
            table_of(twin, name)[name] = tensor
    return twin


def table_of(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """An attribute hides a parameter of its name, and FSDP puts a gathered weight there."""
    for table in (vars(module), module._parameters, module._buffers):
        if name in table:
            return table
    return vars(module)


def shape_at(shape: Sequence[Size], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[size[0]] * size[1] + size[2] for size in shape)


def strides_for(shape: Sequence[int], layout: Sequence[Sequence[Any]]) -> tuple[int, ...]:
    """`layout` lists the axes from the innermost, each with the gap that it skips. None is a broadcast."""
    strides, extent = [0] * len(shape), 1
    for axis, gap in layout:
        if gap is not None:
            strides[axis] = extent + gap
            extent = strides[axis] * shape[axis]
    return tuple(strides)


def order_of(layout: Sequence[Sequence[Any]]) -> list[int] | None:
    """The axes from the outermost, or None if they are in their usual order or one is a broadcast."""
    order = [axis for axis, _ in reversed(layout)]
    return None if order == sorted(order) or any(gap is None for _, gap in layout) else order


def has_layout(tensor: torch.Tensor, layout: Sequence[Sequence[Any]]) -> bool:
    each = zip(tensor.shape, tensor.stride(), strides_for(tensor.shape, layout), strict=True)
    return all(size == 1 or stride == wanted for size, stride, wanted in each)


def definitions(source: str, names: Collection[str]) -> list[ast.stmt]:
    """The top-level statements that define, import or assign to any of these names."""

    def defines(node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return node.name in names
        if isinstance(node, ast.alias):
            return node.name == "*" or (node.asname or node.name.partition(".")[0]) in names
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))
        return any(map(defines, ast.iter_child_nodes(node)))

    return [statement for statement in ast.parse(source).body if defines(statement)]


def source_of(module: str) -> str:
    with open(importlib.import_module(module).__file__ or "", "rb") as file:  # noqa: PTH123
        return importlib.util.decode_source(file.read())


def digest(source: str, names: Collection[str]) -> str:
    """Of those definitions. Comments, layout and the version of Python make no difference to it."""

    def outline(node: Any) -> Any:
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.AST):
            fields = (value for _, value in ast.iter_fields(node) if value not in (None, []))
            return type(node).__name__, [outline(value) for value in fields]
        return [outline(item) for item in node] if isinstance(node, list) else node

    return hashlib.sha256(repr(outline(definitions(source, names))).encode()).hexdigest()[:16]
