"""Writes a notebook's or a script's definitions as a module, since nothing can import them where they are."""

import ast
import builtins
import contextlib
import inspect
import linecache
import symtable
import sys
import textwrap
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...protocol import UsageError
from .portable import SCALARS


def is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    home = sys.modules.get(module or "")
    return (
        module != "__main__"
        and getattr(home, "__spec__", None) is not None
        and getattr(home, name, None) is value
    )


def embed(roots: Iterable[Any]) -> str:
    """A module that defines these functions and classes, and everything of their own that they use."""
    imports, body = {"import torch"}, dict[str, str]()

    def add(name: str, value: Any) -> None:
        if name in body:
            return
        if isinstance(value, ModuleType):
            imports.add(f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}")
        elif home := _import_path(value):
            imports.add(f"from {home[0]} import {home[1]}" + f" as {name}" * (home[1] != name))
        elif isinstance(value, FunctionType | type):
            body[name] = ""  # For a definition that refers to itself.
            source = _source(value)
            for other, held in _globals(value, source):
                add(other, held)
            del body[name]  # It goes after what it uses.
            body[name] = source + f"\n{name} = {value.__name__}\n" * (name != value.__name__)
        elif is_literal(value):
            body[name] = f"{name} = {literal(value)}\n"
        else:
            raise UsageError(
                f"The code uses `{name}`, a {type(value).__name__} from outside it, which cannot be copied. "
                "Pass it as an argument, or make the code a Module that holds it."
            )

    for root in roots:
        add(root.__name__, root)
    return "\n\n".join(["\n".join(sorted(imports)) + "\n", *body.values()])


def is_literal(value: Any) -> bool:
    is_plain = type(value) in (*SCALARS, tuple, list, dict, torch.dtype)
    return is_plain and all(type(leaf) in (*SCALARS, torch.dtype) for leaf in tree_leaves(value))


def literal(value: Any) -> str:
    """Source for a literal. `repr` writes an infinite float as a bare name."""
    if isinstance(value, float) and value - value != 0:
        return f'float("{value}")'
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(literal, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


def _import_path(value: Any) -> tuple[str, str] | None:
    name = getattr(value, "__name__", "")
    if is_importable(value):
        return value.__module__, name
    homes = (home for home in (torch, torch.nn.functional) if getattr(home, name, None) is value)
    return next(((home.__name__, name) for home in homes), None) if name else None


def _functions(value: Any) -> list[FunctionType]:
    members = vars(value).values() if isinstance(value, type) else [value]
    unwrapped = (inspect.unwrap(getattr(each, "__func__", each)) for each in members)
    return [each for each in unwrapped if isinstance(each, FunctionType)]


def _source(value: Any) -> str:
    """A notebook keeps no file for a class, so the class is found through its methods."""
    if value.__name__ == "<lambda>":
        raise UsageError("A lambda has no name for its kernel to take. Write it with `def`.")
    for function in _functions(value):
        lines, line = linecache.getlines(function.__code__.co_filename), function.__code__.co_firstlineno
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == value.__name__:
                    start = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                    if start <= line <= (node.end_lineno or 0):
                        return textwrap.dedent("".join(lines[start - 1 : node.end_lineno])).rstrip() + "\n"
    with contextlib.suppress(OSError, TypeError):
        return textwrap.dedent(inspect.getsource(value))
    raise UsageError(
        f"The source of {value.__name__} cannot be found. Define it in a file or a notebook's cell."
    )


def _globals(value: Any, source: str) -> Iterator[tuple[str, Any]]:
    """What the definition takes from the scopes around it."""
    around = dict(vars(sys.modules.get(value.__module__, builtins)))
    for function in _functions(value):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        around |= function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    around = {base.__name__: base for base in getattr(value, "__bases__", ()) if base is not object} | around
    tables = [symtable.symtable(source, "<definition>", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            name = symbol.get_name()
            if symbol.is_global() and symbol.is_referenced() and name in around and not name.startswith("__"):
                yield name, around[name]
