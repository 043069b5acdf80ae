"""A task's files as text, and what static analysis can tell about their Python."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from .. import text_files
from ..protocol import UsageError

MAX_BYTES = 1 << 20
MAX_NAME = 60


def text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises for a name that is too long
        raise UsageError(f"{path} is missing, or is not a plain file. Check the path.")
    return text_files.read(path, "task file", max_bytes)


def safe_name(name: str) -> str:
    """The name, made safe for a run's folder and for one word of a `#!POPCORN` line."""
    return re.sub(r"[^\w.-]+", "-", name).lstrip(".-")[:MAX_NAME].rstrip(".-") or "task"


def parse(source: str, where: str | Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise UsageError(f"{where}{line}: {error.msg}. Fix the task's Python.") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{where} cannot be read as Python: {error or 'it nests too deeply'}.") from None


def undefined(module: ast.Module, names: tuple[str, ...]) -> list[str]:
    """The `names` that the module certainly does not define."""
    bound = set(_bound(module))
    return [] if "*" in bound else [name for name in names if name not in bound]


def _bound(module: ast.Module) -> Iterator[str]:
    nodes: list[ast.AST] = [module]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            nodes.extend(ast.iter_child_nodes(node))


def packages(files: dict[str, str], start: str) -> dict[str, tuple[str, int]]:
    """The outside packages that importing `start` always imports, each with a file and a line that does."""
    found: dict[str, tuple[str, int]] = {}
    reached = [start] if start in files else []
    for file in reached:
        for name, line in _imports(parse(files[file], file)):
            if f"{name}.py" not in files:
                found.setdefault(name, (file, line))
            elif f"{name}.py" not in reached:
                reached.append(f"{name}.py")
    return found


def _imports(module: ast.Module) -> Iterator[tuple[str, int]]:
    """Top-level imports only. One under a `try`, an `if` or a `def` may never be needed."""
    for node in module.body:
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0], node.lineno
