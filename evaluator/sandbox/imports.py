"""Why an import failed: the module is out of the sandbox's view, or it is not installed at all."""

import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path

NOT_FOUND = re.compile(r"ModuleNotFoundError: No module named '(\w{1,100})'")
FOLDERS_SEARCHED = 500  # Below the working directory.
REMEDY = "Copy in the code that is needed, or install it with pip, without -e."


def missing(error: str) -> str | None:
    """The top-level module that this error says is missing."""
    found = NOT_FOUND.search(error)
    return found[1] if found else None


def is_in(folder: Path, module: str) -> bool:
    return os.path.isfile(folder / f"{module}.py") or any(folder.glob(f"{module}/*.py"))  # noqa: PTH113 - Path's raises in a private folder


def hidden(module: str, place: str) -> str:
    return f"The sandbox hides {module}, which is {place}. {REMEDY}"


def explain(module: str) -> str:
    """Call it outside the sandbox. It names no path of the user's, since a model may be told."""
    if is_in(Path.cwd(), module):
        return hidden(module, "in the working directory")
    if module not in sys.modules and importlib.util.find_spec(module):
        return hidden(module, "an editable install, or on PYTHONPATH in a hidden folder")
    if is_in(Path.home(), module):
        return hidden(module, "in the home folder")
    if _is_below(Path.cwd(), module):
        return hidden(module, "in a folder below the working directory")
    return (
        f"{module} is not installed for the Python that runs evolve. Install it. "
        "If it is a file of your own, copy its code in: the sandbox hides your files."
    )


def _is_below(top: Path, module: str) -> bool:
    for folder, folders, files in itertools.islice(os.walk(top), FOLDERS_SEARCHED):
        if f"{module}.py" in files or (Path(folder).name == module and "__init__.py" in files):
            return True
        folders[:] = [] if "pyvenv.cfg" in files else [name for name in folders if not name.startswith(".")]
    return False
