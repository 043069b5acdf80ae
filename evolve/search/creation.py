"""Creates a run. Everything is checked first, so that bad input leaves no folder behind."""

import logging
import secrets
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..evaluator import attachments, device, formats, tasks
from ..evaluator.formats.base import GENERATED
from ..evaluator.formats.built_in import SEEDS as SEEDS
from ..evaluator.formats.built_in import built_in_seeds as built_in_seeds
from ..evaluator.protocol import COMPILED_NAME, Problem, UsageError
from ..programs import program
from ..settings import Settings
from ..storage import folders
from ..storage.store import Store
from . import lessons
from .archive import Archive, brief_of

log = logging.getLogger("evolve")


def create_run(settings: Settings, runs_dir: Path, queue_only: bool, **objects: Any) -> Path:
    """`objects` are the options of the task that only Python can give: its `code` and its `examples`."""
    problem = find_task(settings, **objects)
    if settings.name is not None:
        folders.check_name(runs_dir, settings.name)
    seeds = [(path.name, read_program(path, "seed file", problem)) for path in map(Path, settings.seed_file)]
    if queue_only and settings.gpu != "auto":
        _warn_if_unknown(gpu := settings.gpu)
    else:
        gpu = find_card(settings.gpu).short_name
    if not queue_only:
        formats.require(problem)
    formats.get(problem.format).try_out(problem, gpu)
    own_seeds = {} if seeds else formats.get(problem.format).seeds(problem, gpu)
    seeds += [seed for seed in own_seeds.items() if seed[0] != COMPILED_NAME or settings.compile is not False]
    learnt = _lessons(settings, problem, gpu)
    winners = [
        (f"the winner of {each.run}", each.source) for each in learnt if each.is_same_task and each.source
    ]
    if settings.random_seed is None:
        settings = replace(settings, random_seed=secrets.randbelow(1 << 31))
    folder = folders.claim(runs_dir, settings.name, f"{problem.name}-{gpu}")
    try:
        attachments.save(problem, folder)
        archive = Archive(store := Store.create(folder))
        with store.transaction():
            for key, value in {"made": time.time(), "gpu": gpu, "settings": settings.to_json()}.items():
                store.put(key, value)
            archive.describe(problem)
            if queue_only:
                archive.describe(archive.brief)
            if learnt:
                lessons.save(store, learnt)
            for name, source in seeds + winners:
                seed = archive.add(source, "seed", name)
                if name.startswith((COMPILED_NAME, GENERATED)):  # A compiler's faults are not for a model.
                    store.save(replace(seed, repairs=0))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    store.close()
    return folder


def _lessons(settings: Settings, problem: Problem, gpu: str) -> list[lessons.Lesson]:
    if not settings.learn_from:
        return []
    return lessons.gather(Path(settings.learn_from), brief_of(problem, gpu), on_cpu=gpu == "cpu")


def _warn_if_unknown(gpu: str) -> None:
    if gpu == "cpu" or device.capability(gpu):
        return
    nearest = device.nearest_known(gpu)
    log.warning(
        "%r is not a GPU that evolve knows. %s The run is made all the same, and resumes only on a GPU "
        "of that name.",
        gpu,
        f"Did you mean --gpu {nearest}?" if nearest else "Names are like h100, l4 and rtx5090.",
    )


def read_program(path: Path, what: str, problem: Problem) -> str:
    if not (source := program.read(path, what)).strip():
        raise UsageError(
            f"The {what} {path} is empty. It has to define custom_kernel(data), ModelNew, or your function."
        )
    return formats.get(problem.format).program(problem, path, source)


def find_task(settings: Settings, **objects: Any) -> Problem:
    if settings.task is None:
        raise UsageError(f"Which task? Give --task, one of: {', '.join(tasks.names())}. {formats.accepted()}")
    problem = formats.find(settings.task, **settings.task_options, **objects)
    if problem.format == "function" and settings.allow_input_writes:
        raise UsageError(
            f"A kernel stands in for {problem.name}, so it may write only where that does. "
            "Leave --allow-input-writes out."
        )
    return problem


def find_card(gpu: str) -> device.Card:
    card = device.find(gpu)
    if card == device.CPU and gpu.lower() == "auto":
        log.warning("No GPU was found, so these are CPU kernels, and their times are the CPU's.")
    return card
