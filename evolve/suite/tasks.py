"""From the values of `--task` to a list of tasks, and the options that each of them takes."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..evaluator import formats
from ..evaluator.formats.base import Format, Target
from ..evaluator.protocol import UsageError

MOST_TASKS = 1000
NOT_FOR_A_SUITE = {
    "target": "--target is a time for one task. Leave it out, or give it to `evolve resume RUN`.",
    "seed_file": "--seed-file is a kernel for one task. Leave it out, or give that task a run of its own.",
}
log = logging.getLogger("evolve")


def is_suite(given: object) -> bool:
    """Whether `--task` names several tasks, or a folder of them."""
    return isinstance(given, list | tuple) or (bool(given) and _is_folder_of_tasks(Target(str(given))))


def listed(given: object) -> Sequence[object]:
    return given if isinstance(given, list | tuple) else [given]


def expand(given: Sequence[object]) -> list[str]:
    """Each task once, in order, with each folder of tasks replaced by its entries."""
    found: dict[str, str] = {}
    for target in (Target(str(each)) for each in given):
        for task in _entries(target) if _is_folder_of_tasks(target) else [target]:
            is_path = task.exists and not formats.get("built_in").recognises(task)
            found.setdefault(os.path.realpath(task.path) if is_path else task.text, task.text)
        if len(found) > MOST_TASKS:
            raise _too_many()
    return list(found.values())


def check_options(tasks: Sequence[str], options: Mapping[str, Any]) -> None:
    for name in options.keys() & NOT_FOR_A_SUITE:
        raise UsageError(NOT_FOR_A_SUITE[name])
    for name in sorted(options.keys() - {name for task in tasks for name in options_for(task, options)}):
        users = " or ".join(each.accepts for each in _formats() if name in each.options)
        raise UsageError(f"--{name} is for {users}, and none of the tasks is one. Leave it out.")


def options_for(task: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """An option of a format, such as `--precision`, goes only to the tasks of that format."""
    own = next((each.options for each in _formats() if each.recognises(Target(task))), ())
    others = {name for each in _formats() for name in each.options if name not in own}
    return {name: value for name, value in options.items() if name not in others}


def _formats() -> list[Format]:
    return [formats.get(name) for name in formats.NAMES]


def _is_task(target: Target) -> bool:
    return any(each.is_task(target) for each in _formats())


def _is_folder_of_tasks(target: Target) -> bool:
    return target.exists and target.path.is_dir() and not _is_task(target)


def _entries(folder: Target) -> list[Target]:
    tasks, others = [], []
    for path in sorted(folder.path.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        # With its folder in front, an entry is never taken for a built-in task of the same name.
        if (entry := Target(f"{str(folder.path).rstrip('/')}/{path.name}")).exists and _is_task(entry):
            tasks.append(entry)
        elif path.is_dir() or path.suffix == ".py":
            others.append(path)
        if len(tasks) > MOST_TASKS:
            raise _too_many()
    if not tasks:
        inner = next((path for path in others if path.is_dir()), None)
        hint = f"Folders inside it are not searched, so name one such as {inner}. " if inner else ""
        raise UsageError(
            f"{folder.path} is not a task, since it has no task.yml, and it holds none. "
            f"{hint}{formats.accepted()}"
        )
    if others:
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        names = ", ".join(path.name for path in others[:5])
        log.warning(f"Not tasks, so left out of {folder.path}: {names}{more}.")
    return tasks


def _too_many() -> UsageError:
    return UsageError(f"A suite has at most {MOST_TASKS:,} tasks. Divide these among several.")
