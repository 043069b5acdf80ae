"""Puts the CUDA launcher's code into a program that imports it, so that the program runs without evolve."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

MODULE = "evolve_cuda"
LAUNCHER = (Path(__file__).parent / "worker" / "launcher.py").read_text(encoding="utf-8")
PUBLIC = ("checked", "compile_cuda", "load_triton")
CURRENT_STREAM = "torch._C._cuda_getCurrentRawStream(device)"

Import = ast.Import | ast.ImportFrom


def inline(source: str, *, current_stream: bool) -> str:
    """The program as one file. One that does not import the launcher, or does not parse, is unchanged.

    Without `current_stream`, kernels run on the default stream, and the added text lacks that word.
    """
    if MODULE not in source:
        return source
    taken = max(map(len, re.findall(f"(?<=_{MODULE})_*", source)), default=-1)
    name = f"_{MODULE}" + "_" * (taken + 1)
    return replace_imports(
        source, [MODULE], lambda node: _assignments(node, name), lambda: _definition(name, current_stream)
    )


def replace_imports(
    source: str,
    modules: Collection[str],
    replacement: Callable[[Import], str],
    preamble: Callable[[], str] = str,
) -> str:
    """Replace each import of one of `modules` by one line. If there is any, `preamble` precedes the code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
    data = source.encode()  # `ast` counts columns in bytes.
    starts = [0, *(match.end() for match in re.finditer(rb"\r\n?|\n", data))]
    edits = []
    for node in ast.walk(tree):
        if isinstance(node, Import) and any(name in modules for name in imported(node)):
            assert node.end_lineno and node.end_col_offset
            start, end = starts[node.lineno - 1], starts[node.end_lineno - 1]
            edits.append((start + node.col_offset, end + node.end_col_offset, replacement(node)))
    if edits and (text := preamble()):
        code = next(node for node in tree.body if not _must_come_first(node))
        first_line = min(node.lineno for node in [code, *getattr(code, "decorator_list", [])])
        top = starts[first_line - 1] + code.col_offset
        edits.append((top, top, "\n" * bool(code.col_offset) + text))
    pieces, done = [], 0
    for start, end, text in sorted(edits):
        pieces += [data[done:start].decode(), text]
        done = end
    return "".join(pieces) + data[done:].decode()


def imported(node: Import) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [] if node.level else [str(node.module)]
    return [alias.name for alias in node.names]


def _must_come_first(node: ast.stmt) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _assignments(node: Import, launcher: str) -> str:
    """One line that binds the names that the import did."""
    if isinstance(node, ast.Import):
        return "; ".join(
            f"{alias.asname or MODULE} = {launcher}"
            if alias.name == MODULE
            else f"import {ast.unparse(alias)}"
            for alias in node.names
        )
    aliases = [ast.alias(name) for name in PUBLIC] if node.names[0].name == "*" else node.names
    return "; ".join(f"{alias.asname or alias.name} = {launcher}.{alias.name}" for alias in aliases)


def _definition(name: str, current_stream: bool) -> str:
    """The launcher inside a function, where its names and the program's cannot hide each other."""
    body = LAUNCHER[LAUNCHER.index("\nimport ") + 1 :]
    if not current_stream:
        body = body.replace(CURRENT_STREAM, "0  # The GPU's default queue.")
    body += "\nreturn SimpleNamespace(**locals())\n"
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)} & set(vars(builtins))
    names = textwrap.fill(", ".join(sorted(used)), 100, subsequent_indent=" " * 4)
    body = (
        '"""Compiles CUDA C++ with NVRTC, and launches it through the driver."""\n'
        f"from builtins import (\n    {names}\n)\nfrom types import SimpleNamespace\n{body}"
    )
    return f"def {name}():\n{textwrap.indent(body, ' ' * 4)}\n\n{name} = {name}()\n\n"
