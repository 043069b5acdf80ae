"""Making a run: everything is checked first, so that bad input leaves no folder behind."""

from __future__ import annotations

import logging
import re
import secrets
import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

from ..evaluator import device, formats, tasks
from ..evaluator.formats.seeds import seeds as seeds_of
from ..evaluator.protocol import Problem, UsageError
from ..programs import program
from ..settings import Settings
from ..storage import folders
from ..storage.store import Store
from .archive import Archive

SEEDS = Path(__file__).parents[1] / "seeds"
# A seed that is only for some GPUs has a line that starts so. It names one level, a range, or a lowest one.
NEEDS = re.compile(r"^# Needs compute capability (\d+\.\d+)(?: to (\d+\.\d+)|( or later))?", re.MULTILINE)
log = logging.getLogger("evolve")


def create_run(settings: Settings, runs_dir: Path, queue_only: bool) -> Archive:
    problem = find_task(settings.task)
    if settings.name is not None:
        folders.check_name(runs_dir, settings.name)
    seeds = [(path.name, read_program(path, "seed file")) for path in map(Path, settings.seed_file)]
    if queue_only and settings.gpu != "auto":
        _warn_if_unknown(gpu := settings.gpu)
    else:
        gpu = find_card(settings.gpu).short_name
    if not queue_only:
        formats.require(problem)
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
    """The task's seeds that can run on this GPU. An unknown GPU gets all the GPU seeds."""
    paths = sorted((SEEDS / task).glob("*.py"))
    paths = [path for path in paths if path.name.startswith("cpu_") == (gpu == "cpu")]
    if gpu == "cpu" or (capability := device.capability(gpu)) is None:
        return paths
    return [path for path in paths if _runs_on(path.read_text(encoding="utf-8"), capability)]


def _runs_on(source: str, capability: device.Capability) -> bool:
    if not (needs := NEEDS.search(source)):
        return True
    lowest, highest = (tuple(map(int, level.split("."))) for level in (needs[1], needs[2] or needs[1]))
    return lowest <= capability and (bool(needs[3]) or capability <= highest)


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


def read_program(path: Path, what: str) -> str:
    if not (source := program.read(path, what)).strip():
        raise UsageError(f"The {what} {path} is empty. It has to define custom_kernel(data), or ModelNew.")
    return source


def find_task(name: str | None) -> Problem:
    if name is None:
        raise UsageError(f"Which task? Give --task, one of: {', '.join(tasks.names())}. {formats.KINDS}")
    return formats.find(name)


def find_card(gpu: str) -> device.Card:
    card = device.find(gpu)
    if card == device.CPU and gpu.lower() == "auto":
        log.warning("No GPU was found, so these are CPU kernels, and their times are the CPU's.")
    return card
