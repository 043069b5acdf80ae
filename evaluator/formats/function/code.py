"""Finds the user's code: the target itself, the files that it imports, and the definitions that it uses."""

import ast
import contextlib
import difflib
import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ...protocol import UsageError
from .portable import definitions, source_of

LIBRARIES = [
    Path(path).resolve()
    for path in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
]
MAX_BYTES = 8 << 20


def load(text: str) -> tuple[Any, str, str]:
    """What `MODULE:NAME` or `FILE.py:NAME` names, with the module's name and its own."""
    where, _, name = text.strip().rpartition(":")
    root, module = _module_of(Path(where).expanduser()) if where.endswith(".py") else (Path.cwd(), where)
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(
            f"{where} cannot be imported by name. Give MODULE:NAME or FILE.py:NAME, "
            "with no dashes or spaces in the module's name."
        )
    sys.path.insert(0, str(root))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = importlib.import_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code may raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {module} in {root} or installed. Check --task.") from None
        raise UsageError(f"{module} fails when it is imported: {explain(error)}. Fix that first.") from None
    if where.endswith(".py") and not Path(found.__file__ or "/").samefile(Path(where).expanduser()):
        raise UsageError(f"{where} has the name of another module, {found.__file__}. Rename the file.")
    if not hasattr(found, name):
        nearest = difflib.get_close_matches(
            name, [each for each in vars(found) if not each.startswith("__")], 1, 0.4
        )
        remedy = f"Did you mean {nearest[0]}?" if nearest else "Name a function, or an instance of a Module."
        raise UsageError(f"{module} defines no {name}. {remedy}")
    return getattr(found, name), module, name


def _module_of(file: Path) -> tuple[Path, str]:
    """The folder to import a file from, and its dotted name there."""
    if not file.is_file():
        raise UsageError(f"There is no file {file}. Check the path, which starts from {Path.cwd()}.")
    file, root = file.resolve(), file.resolve().parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    is_below = file.is_relative_to(Path.cwd()) and all(
        map(str.isidentifier, file.relative_to(Path.cwd()).parent.parts)
    )
    if root == file.parent and is_below and not _imports_a_neighbour(file):  # A package with no __init__.py.
        root = Path.cwd()
    return root, ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _imports_a_neighbour(file: Path) -> bool:
    with contextlib.suppress(SyntaxError, ValueError):
        names = (name.partition(".")[0] for _, name in _imports(ast.parse(file.read_bytes()), "package"))
        return any(file.with_name(f"{name}.py").exists() for name in names)
    return False


def explain(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if _is_own_file(each.filename)]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error).strip()[:400].rstrip('.')}{place}"


def _is_own_file(file: str) -> bool:
    path, evaluator = Path(file).resolve(), Path(__file__).resolve().parents[2]
    return not file.startswith("<frozen") and not any(map(path.is_relative_to, (*LIBRARIES, evaluator)))


def _file_of(module: str) -> str | None:
    """Its source file, found without importing anything that is not imported yet but for its parents."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        spec = importlib.util.find_spec(module)
        return spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
    return None


def is_own(module: str) -> bool:
    """Whether it is the user's, and not an installed library's."""
    top = module.partition(".")[0]
    with contextlib.suppress(ImportError, ValueError):
        if top not in ("evolve", "__main__") and (spec := importlib.util.find_spec(top)):
            places = [spec.origin] if spec.has_location else spec.submodule_search_locations
            return any(_is_own_file(str(place)) for place in places or ())
    return False


def files(modules: Iterable[str], source: str = "") -> dict[str, str]:
    """The user's modules that these, or `source`, import at any depth, by their paths in a package tree."""
    found: dict[str, str] = {}
    waiting, seen = [*modules, *(name for _, name in _imports(ast.parse(source), ""))], {""}
    while waiting:
        if (module := waiting.pop()) in seen or not is_own(module):
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        if file := _file_of(module):
            is_package, text = (
                file.endswith("__init__.py"),
                importlib.util.decode_source(Path(file).read_bytes()),
            )
            found[module.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = text
            with contextlib.suppress(SyntaxError):  # It is imported only on a path that is never taken.
                waiting += [name for _, name in _imports(ast.parse(text), _package(module))]
    if sum(map(len, found.values())) > MAX_BYTES:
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
            waiting += [(module, other) for other in mentioned]
            imports = ast.Module([statement, *definitions(text, mentioned)], [])
            waiting += _followed(imports, _package(module), mentioned)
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


def _mentioned(node: ast.AST) -> set[str]:
    names = (
        each.id if isinstance(each, ast.Name) else each.attr
        for each in ast.walk(node)
        if isinstance(each, ast.Name | ast.Attribute)
    )
    return set(names)


def _followed(tree: ast.AST, package: str, mentioned: set[str]) -> Iterator[tuple[str, str]]:
    """The definitions in the user's other modules that these names may stand for."""
    for alias, imported in _imports(tree, package):
        if (alias in mentioned or alias == "*") and is_own(imported):
            parent, _, last = imported.rpartition(".")
            yield parent, last
            yield from ((parent if alias == "*" else imported, name) for name in mentioned)


def _imports(tree: ast.AST, package: str) -> Iterator[tuple[str, str]]:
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
