"""Times a patched Llama's training step against `torch.compile` and Liger, and follows its loss in training.

PATCH is what `evolve export --as patch` wrote for programs/smollm_step.py:step, as docs/whole-model.md
describes. Each contender has its own processes, with no evolve in the path. On a GPU it needs `liger-kernel`.
Without one, the model is tiny and Liger is left out, which only shows that the script works.
"""

import importlib
import multiprocessing
import runpy
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from evolve.evaluator.protocol import UsageError

from ..helpers import cli

WARM_UP, SAMPLES, BATCHES = 5, 30, 8
EAGER, LIGER, PATCHED = "Eager", "Liger", "Patched"
Contender = tuple[str, bool]  # Whose kernels, and whether the model is compiled.


def prepare(contender: Contender, patch: Path, seed: int) -> tuple[Any, Any]:
    """The module with the step, and the model."""
    kernels, is_compiled = contender
    program = importlib.import_module(f"{__package__}.programs.smollm_step")
    if kernels == LIGER:
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
    model = program.build(seed)
    if kernels == PATCHED and not runpy.run_path(str(patch))["patch"](model):
        raise UsageError(f"{patch} swaps none of the model's layers. Export it for smollm_step.py:step.")
    return program, torch.compile(model) if is_compiled else model


def time_step(contender: Contender, patch: Path) -> tuple[float, float | None]:
    """The median ms, and the peak GB on a GPU."""
    program, model = prepare(contender, patch, 0)
    tokens, times = program.batch(), []
    for number in range(WARM_UP + SAMPLES):
        if program.ON_GPU and number == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        program.both_passes(model, tokens)
        if program.ON_GPU:
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - started))
    return median(times[WARM_UP:]), torch.cuda.max_memory_allocated() / 1e9 if program.ON_GPU else None


def train(contender: Contender, patch: Path, seed: int, steps: int) -> list[float]:
    program, model = prepare(contender, patch, seed)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-4), []
    for number in range(steps):
        losses.append(program.both_passes(model, program.batch(seed * BATCHES + number % BATCHES)).item())
        optimizer.step()
    return losses


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, since both Liger and a patch rebind functions for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def label(contender: Contender) -> str:
    return contender[0] + ", compiled" * contender[1]


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("patch", type=Path, metavar="PATCH")
    parser.add_argument("--rounds", type=cli.count, default=3, help="processes for each time, and seeds")
    parser.add_argument("--steps", type=cli.count, default=200, help="of AdamW")
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    if not options.patch.is_file():
        raise UsageError(f"There is no file {options.patch}. Write it with `evolve export --as patch`.")
    tables = cli.Tables(torch.cuda.get_device_name() if on_gpu else "CPU", options.json)
    contenders = [(name, c) for name in (EAGER, *[LIGER] * on_gpu, PATCHED) for c in (False, True)]

    rounds = [{c: apart(time_step, c, options.patch) for c in contenders} for _ in range(options.rounds)]
    times = {contender: median(each[contender][0] for each in rounds) for contender in contenders}
    tables.table("Forward, loss and backward", "Model", "Step, ms", "Peak memory, GB")
    for contender in contenders:
        tables.row(label(contender), times[contender], rounds[0][contender][1])
    ours, theirs = (min(ms for c, ms in times.items() if (c[0] == PATCHED) == side) for side in (True, False))
    tables.note(f"The patched step is {theirs / ours:.3f} times as fast as the best of the others.")

    seeds = range(options.rounds)
    eager = [apart(train, (EAGER, False), options.patch, seed, options.steps) for seed in seeds]
    tables.table(f"The loss over {options.steps} steps", "Model", "Mean absolute difference from eager's")
    for contender in ((EAGER, True), (PATCHED, False), (PATCHED, True)):
        runs = [apart(train, contender, options.patch, seed, options.steps) for seed in seeds]
        gaps = [abs(a - b) for pair in zip(runs, eager, strict=True) for a, b in zip(*pair, strict=True)]
        tables.row(label(contender), fmean(gaps))


if __name__ == "__main__":
    cli.run(main)
