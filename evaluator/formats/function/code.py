"""Follows the user's code: the files that it imports, and the definitions that it uses."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import site
import symtable
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...protocol import UsageError
from .portable import definitions, source_of

LIBRARIES = [
    Path(path).resolve()
    for path in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]
MAX_BYTES = 8 << 20


def is_own_file(file: str) -> bool:
    path, evaluator = Path(file).resolve(), Path(__file__).resolve().parents[2]
    if file.startswith("<frozen") or any(map(path.is_relative_to, (*LIBRARIES, evaluator))):
        return False
    # A library may lie elsewhere on the path: through a .pth file, PYTHONPATH, or `pip install --target`.
    roots = {Path(entry).resolve() for entry in sys.path}
    return not any(
        part.name in _installed_in(part.parent) for part in (path, *path.parents) if part.parent in roots
    )


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders that an installer put there, as its records list them."""
    records = (each.read_text(errors="replace") for each in folder.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0].partition("/")[0] for text in records for line in text.splitlines()}


def _file_of(module: str) -> str | None:
    """Its source file, found without importing anything that is not imported yet but for its parents."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        spec = importlib.util.find_spec(module)
        return spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
    return None


def path_of(module: str) -> str:
    """Its file, from the root of its package tree."""
    return module.replace(".", "/") + ("/__init__.py" if _package(module) == module else ".py")


def is_own(module: str) -> bool:
    """Whether it is the user's, and not an installed library's."""
    top = module.partition(".")[0]
    with contextlib.suppress(ImportError, ValueError):
        if top not in ("evolve", "__main__") and (spec := importlib.util.find_spec(top)):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations
            return any(is_own_file(str(place)) for place in places or ())
    return False


def files(modules: Iterable[str], source: str = "") -> dict[str, str]:
    """The user's modules that these, or `source`, import at any depth, by their paths in a package tree."""
    found: dict[str, str] = {}
    waiting, seen = [*modules, *(name for _, name in imports(ast.parse(source), ""))], {""}
    size = 0
    while waiting and size <= MAX_BYTES:
        if (module := waiting.pop()) in seen or not is_own(module):
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if file := _file_of(module):
            text = found[path_of(module)] = importlib.util.decode_source(Path(file).read_bytes())
            size += len(text)
            with contextlib.suppress(SyntaxError):  # It is imported only on a path that is never taken.
                waiting += [name for _, name in imports(ast.parse(text), _package(module))]
    if "submission.py" in found:
        raise UsageError("The judge gives a kernel the name submission.py. Rename your file of that name.")
    if size > MAX_BYTES:
        raise UsageError(
            f"The code that it imports is over {MAX_BYTES >> 20} MiB. Install that package with pip."
        )
    return dict(sorted(found.items()))


def used_names(roots: Iterable[tuple[str, str]], source: str = "") -> dict[str, list[str]]:
    """For each module, the top-level names that the `roots` use. A library's are followed no further."""
    used: dict[str, set[str]] = {}
    waiting = [*roots, *_followed(ast.parse(source), "", _mentioned(ast.parse(source)))]
    while waiting:
        module, name = waiting.pop()
        if name in used.get(module, ()) or module.partition(".")[0] == "torch" or not _file_of(module):
            continue
        if not (statements := definitions(text := source_of(module), {name})):
            continue
        used.setdefault(module, set()).add(name)
        for statement in statements:
            mentioned = _mentioned(statement) | {name}
            outer = {name, *global_names(ast.unparse(statement))}
            waiting += [(module, other) for other in outer]
            in_scope = ast.Module([statement, *definitions(text, outer)], [])
            waiting += _followed(in_scope, _package(module), mentioned)
    return {module: sorted(names) for module, names in sorted(used.items())}


def excerpt(module: str, names: list[str]) -> str:
    text = source_of(module)
    lines = text.split("\n")

    def segment(statement: ast.stmt) -> str:
        start = min([statement.lineno, *(each.lineno for each in getattr(statement, "decorator_list", ()))])
        return "\n" * isinstance(statement, ast.FunctionDef | ast.ClassDef) + "\n".join(
            lines[start - 1 : statement.end_lineno]
        )

    return "\n".join(map(segment, definitions(text, names))).strip() + "\n"


def global_names(source: str) -> Iterator[str]:
    """The names that the source takes from outside itself. Its locals and its attributes are none."""
    tables = [symtable.symtable(source, "<definition>", "exec")]
    for table in tables:
        tables += table.get_children()
        yield from (
            each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
        )


def _mentioned(node: ast.AST) -> set[str]:
    names = (
        each.id if isinstance(each, ast.Name) else each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Name | ast.Attribute)
    )
    return set(names)


def _followed(tree: ast.AST, package: str, mentioned: set[str]) -> Iterator[tuple[str, str]]:
    """The definitions in the user's other modules that these names may stand for."""
    for alias, imported in imports(tree, package):
        if (alias in mentioned or alias == "*") and is_own(imported):
            parent, _, last = imported.rpartition(".")
            yield parent, last
            yield from ((parent if alias == "*" else imported, name) for name in mentioned)


def imports(tree: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """The name that each import binds, with the dotted path of what it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((each.asname or each.name, f"{base}.{each.name}") for each in node.names)


def _package(module: str) -> str:
    return module if (_file_of(module) or "").endswith("__init__.py") else module.rpartition(".")[0]
