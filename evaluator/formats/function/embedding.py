"""Writes a notebook's or a script's definitions as a module, since nothing can import them where they are."""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import sys
import textwrap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...protocol import UsageError
from . import code
from .portable import BOOKKEEPING, SCALARS

PREFIX = "_original_"  # Of the name of such a module.


def is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    home = sys.modules.get(module or "")
    return (
        module != "__main__"
        and getattr(home, "__spec__", None) is not None
        and getattr(home, name, None) is value
    )


def is_module(value: Any) -> bool:
    """A function that a decorator has made into a Module, as Hugging Face's do, counts as a function."""
    return isinstance(value, torch.nn.Module) and not _function_name(value)


def _function_name(module: torch.nn.Module) -> str | None:
    """Such a function has a class of its own, holds nothing, and keeps its name in its file."""
    kind = type(module)
    if "<locals>" not in kind.__qualname__ or vars(module).keys() - BOOKKEEPING:
        return None
    if module._parameters or module._buffers or module._modules or kind.__module__ == "__main__":
        return None
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    found = (
        (name, inspect.unwrap(each) if type(each) is FunctionType else each) for name, each in names.items()
    )
    return next((name for name, held in found if type(held) is kind), None)  # A patch may have wrapped it.


def import_path(value: Any) -> tuple[str, str] | None:
    """A module that holds it, and its name there. A decorator or `partial` can hide both."""
    if is_importable(value):
        return value.__module__, value.__name__
    if not callable(value):
        return None
    if isinstance(value, torch.nn.Module) and (name := _function_name(value)):
        return type(value).__module__, name
    for home in (torch, torch.nn.functional):
        if getattr(home, name := getattr(value, "__name__", ""), None) is value:
            return home.__name__, name
    inner = [getattr(value, "func", None), *_enclosed(value).values()]
    for module in (getattr(each, "__module__", None) for each in (value, *inner)):
        if isinstance(module, str) and code.is_own(module) and module in sys.modules:
            for name, held in vars(sys.modules[module]).items():
                if held is value:
                    return module, name
    return None


def embed(roots: Mapping[str, Any]) -> str:
    """A module that defines these names, and everything of their own that they use."""
    imports, body, seen = {"import torch"}, list[str](), dict[str, Any]()

    # A class with no methods has no link to the notebook that it is from, but its neighbours have.
    scopes = {
        each.__module__: each.__globals__
        for root in roots.values()
        for each in _functions(root)
        if each.__code__.co_filename != "<string>"
    }

    def add(name: str, value: Any) -> None:
        if name in seen:
            if seen[name] is not value and not (is_literal(value) and literal(value) == literal(seen[name])):
                raise UsageError(f"The code uses two different things that are named `{name}`. Rename one.")
            return
        seen[name] = value
        if isinstance(value, ModuleType):
            imports.add(f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}")
        elif home := import_path(value):
            imports.add(f"from {home[0]} import {home[1]}" + f" as {name}" * (home[1] != name))
        elif is_literal(value):
            body.append(f"{name} = {literal(value)}\n")
        elif isinstance(value, functools.partial) and is_literal((value.args, value.keywords)):
            add(inner := f"_whole_{name}", value.func)
            imports.add("import functools")
            bound = f"*{literal(value.args)}, **{literal(value.keywords)}"
            body.append(f"{name} = functools.partial({inner}, {bound})\n")
        elif isinstance(value, type) or (_functions(value) and hasattr(value, "__name__")):
            source = _source(value)
            for other, held in _globals(value, source, scopes.get(value.__module__, {})):
                try:
                    add(other, held)
                except UsageError:
                    if other in code.global_names(_without_constructor(source)):
                        raise
                    del seen[other]  # A module is rebuilt from its attributes, so this is never needed.
            body.append(source + f"\n{name} = {value.__name__}\n" * (name != value.__name__))
        else:
            raise UsageError(
                f"The code uses `{name}`, a {type(value).__name__} from outside it, which cannot be copied. "
                "Pass it as an argument, or make the code a Module that holds it."
            )

    for name, root in roots.items():
        add(name, root)
    return "\n\n".join(["\n".join(sorted(imports)) + "\n", *body])


def _without_constructor(source: str) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            node.body = [ast.Pass()]
    return ast.unparse(tree)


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


def _functions(value: Any) -> list[FunctionType]:
    """The function under any decorators, or the methods of a class."""
    members = vars(value).values() if isinstance(value, type) else [getattr(value, "fn", value)]  # Triton's.
    plain = (getattr(each, "__func__", None) or getattr(each, "fget", each) for each in members)
    return [inner for each in plain if isinstance(inner := inspect.unwrap(each), FunctionType)]


def _enclosed(function: Any) -> dict[str, Any]:
    if not isinstance(function, FunctionType):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _source(value: Any) -> str:
    name = value.__name__
    if name == "<lambda>":
        raise UsageError("A lambda in a script or a notebook cannot be copied. Write it with `def`.")
    if not (source := next(_sources(value), None)):
        raise UsageError(f"The source of {name} cannot be found. Define it in a file or a notebook's cell.")
    is_wrapped_later = hasattr(value, "__wrapped__") and not source.startswith("@")
    hides_a_decorated_one = any(
        isinstance(each, FunctionType) and each.__globals__.get(each.__name__) is value
        for each in _enclosed(value).values()
        if each is not value
    )
    if is_wrapped_later or (hides_a_decorated_one and not hasattr(value, "__wrapped__")):
        raise UsageError(
            f"{name} is wrapped in a way that cannot be copied. Apply the decorator with @, and have it "
            "use functools.wraps. Or move the code to a file that can be imported."
        )
    return source


def _sources(value: Any) -> Iterator[str]:
    """A notebook keeps no file for a class, so that is found by its methods, or else in the latest cell."""
    places: list[tuple[str, int | None]] = [
        (each.__code__.co_filename, each.__code__.co_firstlineno) for each in _functions(value)
    ]
    if isinstance(value, type):
        script = getattr(sys.modules.get(value.__module__), "__file__", None)
        imported = {
            vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is ModuleType
        }
        cells = [
            file
            for file in reversed(list(linecache.cache))
            if file not in imported and code.is_own_file(file)
        ]
        places += [(file, None) for file in (script, *cells) if file]
    for file, line in places:
        lines = linecache.getlines(file)
        with contextlib.suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(lines))):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == value.__name__:
                    start = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                    if line is None or start <= line <= (node.end_lineno or 0):
                        yield textwrap.dedent("".join(lines[start - 1 : node.end_lineno])).rstrip() + "\n"


def _globals(value: Any, source: str, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What the definition takes from the scopes around it."""
    around = {base.__name__: base for base in getattr(value, "__bases__", ()) if base is not object}
    around |= vars(sys.modules.get(value.__module__, builtins)) | scope
    for function in _functions(value):
        if function.__module__ == value.__module__ and function.__code__.co_filename != "<string>":
            around |= function.__globals__ | _enclosed(function)
    for name in code.global_names(source):
        if name in around and not name.startswith("__"):
            yield name, around[name]
