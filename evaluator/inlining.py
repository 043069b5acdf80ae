"""Puts the CUDA launcher's code into a program that imports it, so that the program runs without evolve."""

import ast
import builtins
import re
import textwrap
import warnings
from pathlib import Path

MODULE = "evolve_cuda"
LAUNCHER = (Path(__file__).parent / "worker" / "launcher.py").read_text(encoding="utf-8")
PUBLIC = ("checked", "compile_cuda")
CURRENT_STREAM = "torch._C._cuda_getCurrentRawStream(device)"


def inline(source: str, *, current_stream: bool) -> str:
    """The program as one file. One that does not import the launcher, or does not parse, is unchanged.

    Without `current_stream`, kernels run on the default stream, and the added text lacks that word.
    """
    if MODULE not in source:
        return source
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source
    imports = [node for node in ast.walk(tree) if _imports_launcher(node)]
    if not imports:
        return source
    name = f"_{MODULE}"
    while name in source:
        name += "_"

    data = source.encode()  # `ast` counts columns in bytes.
    starts = [0, *(match.end() for match in re.finditer(rb"\r\n?|\n", data))]
    code = next(node for node in tree.body if not _must_come_first(node))
    first_line = min(node.lineno for node in [code, *getattr(code, "decorator_list", [])])
    top = starts[first_line - 1] + code.col_offset
    edits = [(top, top, "\n" * bool(code.col_offset) + _definition(name, current_stream))]
    for node in imports:
        assert isinstance(node, ast.Import | ast.ImportFrom) and node.end_lineno and node.end_col_offset
        start, end = starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1]
        edits.append((start, end + node.end_col_offset, _assignments(node, name)))
    pieces, done = [], 0
    for start, end, text in sorted(edits):
        pieces += [data[done:start].decode(), text]
        done = end
    return "".join(pieces) + data[done:].decode()


def _imports_launcher(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == MODULE and not node.level
    return isinstance(node, ast.Import) and any(alias.name == MODULE for alias in node.names)


def _must_come_first(node: ast.stmt) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__"
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _assignments(node: ast.Import | ast.ImportFrom, launcher: str) -> str:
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
