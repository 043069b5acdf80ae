"""Making a run: everything is checked first, so that bad input leaves no folder behind."""

from __future__ import annotations

import logging
import secrets
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

from . import folders, program
from .archive import Archive
from .evaluator import device, problems, tasks
from .evaluator.problems.seeds import seeds as seeds_of
from .evaluator.protocol import Problem, UsageError
from .settings import Settings
from .store import Store

SEEDS = Path(__file__).with_name("seeds")
log = logging.getLogger("evolve")


def found(settings: Settings, runs_dir: Path, queue_only: bool) -> Archive:
    problem = find_task(settings.task)
    if settings.name is not None:
        folders.check_name(runs_dir, settings.name)
    seeds = [(path.name, read_program(path, "seed file")) for path in map(Path, settings.seed_file)]
    gpu = settings.gpu if queue_only and settings.gpu != "auto" else find_card(settings.gpu).short_name
    if not queue_only:
        problems.require(problem)
    seeds = seeds or _own_seeds(problem, gpu)
    if settings.random_seed is None:
        settings = replace(settings, random_seed=secrets.randbelow(1 << 31))
    folder = folders.claim(runs_dir, settings.name, f"{problem.name}-{gpu}")
    try:
        archive = Archive(store := Store.create(folder))
        with store.transaction():
            for key, value in {"made": time.time(), "gpu": gpu, "settings": settings.to_json()}.items():
                store.put(key, value)
            if problem.format != "built_in":
                store.put("problem", asdict(problem))
            if queue_only:
                store.put("brief", asdict(archive.brief))
            for name, source in seeds:
                archive.add(source, "seed", name)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return archive


def _own_seeds(problem: Problem, gpu: str) -> list[tuple[str, str]]:
    if problem.format != "built_in":
        return list(seeds_of(problem).items())
    return [(path.name, program.read(path, "seed file")) for path in built_in_seeds(problem.name, gpu)]


def built_in_seeds(task: str, gpu: str) -> list[Path]:
    return [
        path for path in sorted((SEEDS / task).glob("*.py")) if path.name.startswith("cpu_") == (gpu == "cpu")
    ]


def read_program(path: Path, what: str) -> str:
    if not (source := program.read(path, what)).strip():
        raise UsageError(f"The {what} {path} is empty. It has to define custom_kernel(data), or ModelNew.")
    return source


def find_task(name: str | None) -> Problem:
    if name is None:
        raise UsageError(f"Which task? Give --task, one of: {', '.join(tasks.names())}. {problems.KINDS}")
    return problems.find(name)


def find_card(gpu: str) -> device.Card:
    card = device.find(gpu)
    if card == device.CPU and gpu.lower() == "auto":
        log.warning("No GPU was found, so these are CPU kernels, and their times are the CPU's.")
    return card
