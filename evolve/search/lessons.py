"""`--learn-from`: what earlier runs found on related tasks. A new run keeps its own copy of that."""

import contextlib
import logging
import math
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..evaluator.protocol import Brief, UsageError
from ..storage import folders, stored, tickets
from ..storage.store import FILE, Store
from .archive import Archive

RELATED = 4  # Runs that a new one draws on.
FAILURES = 3  # From each.
CALL = re.compile(r"(?<!\w)(?<!def )(?<!class )([A-Za-z]\w{0,60}+)\(")
BOILERPLATE = re.compile(  # Calls that most tasks make, whatever they compute.
    r"super|range|len|int|float|tuple|list|rand\w*|empty|zeros|ones|tensor|parameter|generator|manualseed"
    r"|contiguous|to|size|view|reshape|makematchreference"
)
KINDS = {  # Operations of one kind call for the same techniques.
    "a reduction": r"\w*norm(alize|\dd)?|\w*softmax|logsumexp|sum|mean|var|std|(a|arg)?(max|min)"
    r"|\w*loss|crossentropy",
    "an activation": r"\w*elu\d?|silu|\w*sigmoid|\w*tanh|mish|\w*swish|softplus|softsign",
    "a matrix product": r"matmul|\w*mm|linear|einsum|\w*attention",
    "a convolution": r"conv(transpose)?\dd",
    "a pooling": r"\w*pool\dd",
    "a scan": r"cum(sum|prod|max|min)",
}
log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Lesson:
    run: str
    task: str
    baseline_name: str
    failures: list[tuple[str, str, str]]  # A model's idea, the status that it got, and the reason.
    source: str | None = None  # The winner, if it was a confirmed gain.
    speedup: float | None = None
    ideas: tuple[str, ...] = ()  # Those that led to the winner.
    is_same_task: bool = False  # By its name. Its shapes or its GPU may differ.


def gather(runs_dir: Path, brief: Brief, on_cpu: bool) -> list[Lesson]:
    """From the most related runs, and among equals from the latest. No code of theirs is run."""
    runs = [runs_dir] if (runs_dir / FILE).is_file() else folders.runs(runs_dir)
    if not runs:
        raise UsageError(f"--learn-from finds no run in {runs_dir}. Give a run, or a folder of runs.")
    found = list(_read(runs[::-1], on_cpu))
    scores = relatedness(operations(brief), [operations(theirs) for theirs, _ in found])
    lessons = [
        replace(lesson, is_same_task=(theirs.name, theirs.format) == (brief.name, brief.format))
        for score, (theirs, lesson) in sorted(zip(scores, found, strict=True), key=lambda each: -each[0])
        if score
    ][:RELATED]
    if lessons:
        log.warning(f"Prompts will draw on the kernels of {', '.join(lesson.run for lesson in lessons)}.")
    else:
        log.warning(f"No run in {runs_dir} has a gain or a failure on a related task, so nothing is learnt.")
    return lessons


def save(store: Store, lessons: list[Lesson]) -> None:
    store.put("lessons", [stored.Lesson.dump(lesson) for lesson in lessons])


def load(store: Store) -> list[Lesson]:
    return [stored.Lesson.load(each, Lesson) for each in store.get("lessons", [])]


def operations(brief: Brief) -> set[str]:
    """The task's name, what its code calls, and of which kinds. `nn.LayerNorm` is `F.layer_norm`."""
    calls = (name for source in brief.sources.values() for name in CALL.findall(source))
    names = {name.replace("_", "").lower() for name in (brief.name, *calls)}
    kinds = {kind for kind, pattern in KINDS.items() if any(re.fullmatch(pattern, name) for name in names)}
    return kinds | {name for name in names if not BOILERPLATE.fullmatch(name)}


def relatedness(ours: set[str], others: list[set[str]]) -> list[float]:
    """The share of their operations that two tasks have in common, in which a rare one counts for more."""
    counts = Counter(name for each in (ours, *others) for name in each)

    def weight(names: set[str]) -> float:
        return sum(math.log((len(others) + 2) / counts[name]) for name in names)

    return [weight(ours & theirs) / (weight(ours | theirs) or 1) for theirs in others]


def _read(runs: list[Path], on_cpu: bool) -> Iterator[tuple[Brief, Lesson]]:
    for folder in runs:
        try:
            with contextlib.closing(Store(folder)) as store:
                archive = Archive(store)
                is_comparable = archive.machine and (archive.gpu == "cpu") == on_cpu
                if is_comparable and ((lesson := _lesson(archive)).source or lesson.failures):
                    yield archive.brief, lesson
        except (UsageError, sqlite3.Error) as error:
            log.warning(f"Nothing is learnt from {folder.name}: {error}")


def _lesson(archive: Archive) -> Lesson:
    brief, failures = archive.brief, tickets.failures(archive.store, FAILURES)
    lesson = Lesson(archive.store.folder.resolve().name, brief.name, brief.baseline_name, failures)
    if not (best := archive.leader()) or (result := archive.reported(best)).verdict != "faster":
        return lesson
    ideas = tuple(each.note for each in archive.lineage(best) if each.ticket and each.note)
    return replace(lesson, source=archive.source(best), speedup=result.speedup, ideas=ideas)
