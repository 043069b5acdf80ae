"""Finds the function or the Module that a task names, and refuses whatever else it may be."""

import ast
import contextlib
import difflib
import functools
import importlib
import inspect
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...protocol import UsageError
from . import code, embedding


class Original(NamedTuple):
    target: Any
    name: str
    home: str | None  # The module to import it from, under that name. A script or a notebook is none.


def find(task: Any) -> Original:
    """From `MODULE:NAME`, from `FILE.py:NAME`, or from the object itself."""
    original = load(task) if isinstance(task, str) else _identify(task)
    target, name, home = original
    if isinstance(target, type):
        raise UsageError(
            f"{name} is a class. Give an instance of it: add a line such as `layer = {name}(...)`, "
            "and name that."
        )
    if inspect.ismethod(target):
        raise UsageError(f"{name} is a method. Give its Module, or wrap the call in a function.")
    if hasattr(target, "_torchdynamo_orig_callable") or isinstance(target, torch.jit.ScriptModule):
        raise UsageError(f"{name} is already compiled. Give it as it was before torch.compile or torch.jit.")
    is_function = inspect.isroutine(inspect.unwrap(target)) or isinstance(target, functools.partial)
    if not (isinstance(target, torch.nn.Module) or is_function or (home and callable(target))):
        raise UsageError(f"{name} is a {type(target).__name__}. Give a function, or an instance of a Module.")
    return original


def _identify(target: Any) -> Original:
    if embedding.is_module(target):
        return Original(target, type(target).__name__, None)
    if place := embedding.import_path(target):
        return Original(target, place[1], place[0])
    function = target.func if isinstance(target, functools.partial) else target
    return Original(target, getattr(function, "__name__", "The task"), None)


def load(text: str) -> Original:
    """Whatever `MODULE:NAME` or `FILE.py:NAME` stands for."""
    where, _, name = text.strip().rpartition(":")
    root, module = _module_of(Path(where).expanduser()) if where.endswith(".py") else (Path.cwd(), where)
    if not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(
            f"{where} cannot be imported by name. Give MODULE:NAME or FILE.py:NAME, "
            "with no dashes or spaces in the module's name."
        )
    top = module.partition(".")[0]
    if not where.endswith(".py") and not (root / top).exists() and (root / "src" / top).is_dir():
        root /= "src"
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = importlib.import_module(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code may raise anything
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UsageError(f"There is no module {module} in {root} or installed. Check the name.") from None
        raise UsageError(f"{module} fails when it is imported: {explain(error)}. Fix that first.") from None
    if where.endswith(".py") and not Path(found.__file__ or "/").samefile(Path(where).expanduser()):
        raise UsageError(f"{where} has the name of another module, {found.__file__}. Rename the file.")
    if not hasattr(found, name):
        nearest = difflib.get_close_matches(
            name, [each for each in vars(found) if not each.startswith("__")], 1, 0.4
        )
        remedy = f"Did you mean {nearest[0]}?" if nearest else "Name a function, or an instance of a Module."
        raise UsageError(f"{module} defines no {name}. {remedy}")
    return Original(getattr(found, name), name, None if module == "__main__" else module)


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
        names = (name.partition(".")[0] for _, name in code.imports(ast.parse(file.read_bytes()), "package"))
        return any(file.with_name(f"{name}.py").exists() for name in names)
    return False


def explain(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    cause = f"{type(error).__name__}: {str(error).strip()[:400]}".rstrip(".: ")
    frames = [each for each in traceback.extract_tb(error.__traceback__) if code.is_own_file(each.filename)]
    if not frames:
        return cause
    file, line, text = Path(frames[-1].filename), frames[-1].lineno, (frames[-1].line or "")[:200]
    if file.name.startswith(embedding.PREFIX):  # A copy, whose line numbers are not the user's.
        return f"{cause} (in {frames[-1].name}: `{text}`)"
    shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return f"{cause} ({shown}, line {line}: `{text}`)"
