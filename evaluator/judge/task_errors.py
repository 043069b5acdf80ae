"""An error in a task's own code, told by the user's names for its files."""

import traceback
from pathlib import Path

from ..protocol import Fault, TaskFault
from ..sandbox import builds, imports
from ..task import Case, Task, label


def as_fault(task: Task, case: Case, error: BaseException) -> TaskFault:
    if isinstance(error, Fault):
        return TaskFault(label(case), f"it {error.reason}")
    cause = f"{type(error).__name__}: {str(error).strip()[:600]}"
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    return TaskFault(label(case), cause + notes, _places(task, error))


def _places(task: Task, error: BaseException) -> list[str]:
    """The last line that ran in each of the task's files, innermost first."""
    places: dict[str, str] = {}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)  # torch has a utils.py too.
        if path.parent.name == "<task>" or path.is_relative_to(builds.root() / "tasks"):
            name = task.file_names.get(path.name, path.name)
            places.setdefault(name, f"{name}, line {frame.lineno}: {(frame.line or '')[:200]}")
    return list(places.values())


def remedy(task: Task, fault: TaskFault) -> str:
    if module := imports.missing(fault.cause):
        return imports.explain(module)
    if task.device.type == "cpu" and any(word in fault.cause for word in ("CUDA", "NVIDIA", "cuda")):
        return "The task needs a GPU. Run it on a machine with one, or use --queue-only here."
    if fault.cause.startswith("FileNotFoundError"):
        return "A task runs from a copy of its own files, and sees no others. Generate the data in its code."
    fix = "that line" if fault.places else "the task"
    if gpus := task.brief().gpus:
        return f"It is meant for these GPUs: {', '.join(gpus)}. Use one of them, or fix {fix}."
    return f"Fix {fix}, and start again."
