"""Reads a GPU MODE problem: a folder whose task.yml lists its files and cases."""

import ast
import difflib
import math
import os
import re
from pathlib import Path
from typing import Any, NoReturn, get_args

from ...protocol import Json, Problem, Ranking, UsageError
from .. import sources
from . import document, problem_set
from .harness import Harness

FILE_NAMES = ("task.yml", "task.yaml")
FUNCTIONS = ("generate_input", "ref_kernel", "check_implementation")
TIMEOUTS = ("test_timeout", "benchmark_timeout", "ranked_timeout")
KEYS = ("files", "lang", "description", "tests", "benchmarks", "ranking_by", "multi_gpu", *TIMEOUTS)
MAX_FILES = 64
MAX_CASES = 1000


def read(path: Path) -> Problem:
    task = TaskFile(_task_file(path) if path.is_dir() else path)
    folder = task.path.parent.resolve()
    listing = problem_set.listing(folder)
    gpus = problem_set.gpus(listing) or problem_set.gpus(task.fields)
    task.refuse_other_machines(gpus)
    files = task.files()
    harness = Harness(files.get("eval.py", ""))
    generator = task.generator(files)
    spec = {
        "description": task.description(),
        "tests": task.cases("tests", generator, harness),
        "benchmarks": task.cases("benchmarks", generator, harness),
        "ranking_by": task.ranking(),
        "timeout": task.timeout(),
        "gpus": gpus if listing else [],  # Only a problem with a leaderboard has GPUs.
        "timing": harness.timing,
    }
    name = sources.safe_name(str(listing.get("name") or folder.name))
    return Problem(name, "gpu_mode", files, spec, problem_set.deadline(listing), task.file_names)


class TaskFile:
    """Each method reads one key, or says what is wrong with it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fields = document.read(path)
        self._sources: dict[str, Path] = {}
        self.file_names: dict[str, str] = {}  # The sources of the files that are stored under another name.
        if not isinstance(self.fields, dict):
            raise UsageError(f"{path} has no keys such as `files`. `evolve new-task NAME` writes an example.")
        if "problems" in self.fields and "files" not in self.fields:
            raise UsageError(f"{path} lists a set of problems. Give the folder of one of them.")
        absent = [key for key in KEYS if key not in self.fields]
        for key in self.fields.keys() - KEYS:  # Unknown keys are ignored, unless they look like typos.
            for meant in difflib.get_close_matches(str(key).strip().lower(), absent, n=1, cutoff=0.85):
                self.fail(key, f"there is no such key. Did you mean `{meant}`?")

    def fail(self, key: str, cause: str) -> NoReturn:
        raise UsageError(f"{self.path}: `{key}`: {cause}") from None

    def refuse_other_machines(self, gpus: list[str]) -> None:
        if self.fields.get("multi_gpu"):
            self.fail("multi_gpu", "this problem needs several GPUs, and evolve times a kernel on one.")
        if gpus and all(re.match(r"MI\d", gpu, re.IGNORECASE) for gpu in gpus):
            raise UsageError(
                f"{self.path.parent} is a problem for AMD GPUs alone ({', '.join(gpus)}), and evolve "
                "runs on NVIDIA GPUs and the CPU. Choose another problem."
            )
        if (lang := self.fields.get("lang") or "py") != "py":
            self.fail("lang", f'it is {_shown(lang)}, and evolve runs only Python problems: "py".')

    def files(self) -> dict[str, str]:
        files = {}
        for key, entry in self._entries("files", MAX_FILES, "{name: reference.py, source: reference.py}"):
            name, source = entry.get("name"), entry.get("source")
            if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+ -]{0,99}", name, re.ASCII)):
                self.fail(f"{key}.name", f"it is {_shown(name)}. Give a plain file name, with no folder.")
            if not isinstance(source, str):
                self.fail(f"{key}.source", f"it is {_shown(source)}. Give a path from this file's folder.")
            if source == "@SUBMISSION@" or name == "submission.py":
                continue
            if name in files:
                self.fail(f"{key}.name", f"{name} is listed twice. Remove one.")
            self._sources[name] = self.path.parent / source.replace("\\", "/")
            if source != name:
                self.file_names[name] = source
            try:
                files[name] = sources.text(self._sources[name])
            except UsageError as error:
                self.fail(f"{key}.source", str(error))
            if name.endswith(".py") and name != "eval.py":
                sources.parse(files[name], self._sources[name])
        return files

    def generator(self, files: dict[str, str]) -> ast.arguments | None:
        """Check reference.py, and return the parameters of its `generate_input` if they can be read."""
        if "eval.py" in files and "custom_kernel" not in files["eval.py"]:
            raise UsageError(
                f"{self.path.parent} has a harness of its own: its eval.py calls no custom_kernel(data), "
                "which is what evolve optimizes. Restate the problem in the form of `evolve new-task`."
            )
        if "reference.py" not in files:
            self.fail("files", "it has no reference.py. Add {name: reference.py, source: reference.py}.")
        path = self._sources["reference.py"]
        module = sources.parse(files["reference.py"], path)
        if missing := sources.undefined(module, FUNCTIONS):
            raise UsageError(
                f"{path} does not define {' or '.join(missing)}. A reference has generate_input(**case), "
                "ref_kernel(data) and check_implementation(data, output)."
            )
        for package, (file, _) in sources.packages(files, "reference.py").items():
            if (self.path.parent / f"{package}.py").is_file():
                self.fail("files", f"it has no {package}.py, which {file} imports. Add it.")
        found = [n for n in module.body if isinstance(n, ast.FunctionDef) and n.name == "generate_input"]
        return found[-1].args if found and not found[-1].decorator_list else None

    def cases(self, name: str, generator: ast.arguments | None, harness: Harness) -> list[Json]:
        if name == "tests" and self.fields.get(name) in (None, []):
            return []  # The benchmarks are checked too.
        cases = []
        for key, case in self._entries(name, MAX_CASES, "{size: 1024, seed: 1}"):
            for argument, value in case.items():
                if not (isinstance(argument, str) and argument.isidentifier()):
                    self.fail(key, f"{_shown(argument)} cannot name an argument. Write `name: value`.")
                if not _plain(value):
                    self.fail(f"{key}.{argument}", f"it is {_shown(value)}. Give a number, a word or a list.")
            if generator and (cause := _argument_mismatch(case, generator)):
                self.fail(key, f"{cause} Make the case and reference.py agree.")
            cases.append({argument: harness.passes(value) for argument, value in case.items()})
            if type(seed := cases[-1].get("seed", 0)) is not int:
                self.fail(f"{key}.seed", f"it is {_shown(seed)}. Give an integer.")
        return cases

    def description(self) -> str:
        text = self.fields.get("description") or ""
        if not isinstance(text, str):
            self.fail("description", "it is not text. Write `description: |`, and indent the text below.")
        return text.strip().encode(errors="replace").decode()  # A YAML escape can give a lone surrogate.

    def ranking(self) -> str:
        if (ranking := self.fields.get("ranking_by", "last")) not in get_args(Ranking):
            self.fail("ranking_by", f"it is {_shown(ranking)}. Use one of: {', '.join(get_args(Ranking))}.")
        return str(ranking)

    def timeout(self) -> float | None:
        given = {key: self.fields[key] for key in TIMEOUTS if self.fields.get(key) is not None}
        for key, seconds in given.items():
            if type(seconds) not in (int, float) or not 0 < seconds <= 1e6:
                self.fail(key, f"it is {_shown(seconds)}. Give a number of seconds, above 0 and up to 1e6.")
        return max(map(float, given.values()), default=None)

    def _entries(self, key: str, limit: int, example: str) -> list[tuple[str, Json]]:
        entries = self.fields.get(key)
        if not (isinstance(entries, list) and entries):
            self.fail(key, f"it is {_shown(entries)}. Give a list of entries such as `- {example}`.")
        if len(entries) > limit:
            self.fail(key, f"it has {len(entries):,} entries, and the limit is {limit:,}. List fewer.")
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                self.fail(f"{key}[{index}]", f"it is {_shown(entry)}. Give an entry such as `{example}`.")
        return [(f"{key}[{index}]", entry) for index, entry in enumerate(entries)]


def _task_file(folder: Path) -> Path:
    found = [folder / name for name in FILE_NAMES if os.path.lexists(folder / name)]
    if len(found) > 1:
        raise UsageError(f"{folder} has both a task.yml and a task.yaml. Give the file that you mean.")
    if not found:
        inside = min(folder.glob("*/task.y*ml"), default=None)
        remedy = f"Give one problem, such as {inside.parent}." if inside else "`evolve new-task` writes one."
        raise UsageError(f"{folder} is not a GPU MODE problem: it has no task.yml. {remedy}")
    return found[0]


def _argument_mismatch(case: Json, parameters: ast.arguments) -> str | None:
    names = [parameter.arg for parameter in parameters.args + parameters.kwonlyargs]
    needed = [parameter.arg for parameter in parameters.args[: -len(parameters.defaults) or None]]
    needed += [
        p.arg for p, default in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if not default
    ]
    if not parameters.kwarg and (unknown := [name for name in case if name not in names]):
        return f"generate_input takes no `{unknown[0]}`, only: {', '.join(names)}."
    if absent := [name for name in needed if name not in case]:
        return f"it has no `{absent[0]}`, which generate_input needs."
    return None


def _plain(value: Any) -> bool:
    """Whether it survives a round trip through JSON."""
    if isinstance(value, list):
        return all(map(_plain, value))
    if isinstance(value, str):
        return value.isprintable()
    return value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _shown(value: Any) -> str:
    text = "missing" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
