"""Compares evolve's times with those of KernelBench-Verified's harness, for eager and for `torch.compile`.

It draws ten problems from each of levels 2 and 3, and screens the "torch.compile" seed of each under
`--precision tf32`. The harness's `time_execution_with_cuda_event` times the same two programs, with TF32 on.
All problems compile in parallel, and nothing is timed until the last is done, so that the host is idle. Both
sides share a program's compile cache, so they run the same kernels. A row is printed as soon as it is known.
"""

import contextlib
import importlib
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any

from evolve.evaluator import device, formats
from evolve.evaluator.client import Evaluator
from evolve.evaluator.judge.gpu_lock import GpuLock
from evolve.evaluator.protocol import Job, Result, UsageError
from evolve.evaluator.sandbox import builds

from ..helpers import cli
from ..helpers.compiling import while_compiling

SEED, LEVELS, PER_LEVEL = 15, (2, 3), 10
TRIALS = 30
BAR = 0.05
TOLERANCE = 1e-3  # KernelBench-Verified's, both relative and absolute.
_kept: dict[str, Any] = {}


def problems(checkout: Path, level: int) -> dict[str, Path]:
    """By names such as "2/21", in the order of their numbers."""
    files = {int(path.name.split("_")[0]): path for path in checkout.glob(f"KernelBench/level{level}/*_*.py")}
    if len(files) < PER_LEVEL:
        raise UsageError(f"{checkout} has no level {level}. Give a checkout of KernelBench-Verified.")
    return {f"{level}/{number}": files[number] for number in sorted(files)}


def load_harness(checkout: Path) -> ModuleType:
    """Its eval.py alone. The package around it imports the clients of several model providers."""
    package = sys.modules["src"] = ModuleType("src")
    package.__path__ = [str(checkout / "src")]
    sys.modules["src.utils"] = ModuleType("src.utils")
    return importlib.import_module("src.eval")


def compile_here(checkout: Path, source: str, gpu: device.Card, cache: Path) -> bool:
    """Whether the outputs of `Model` and `ModelNew` agree. It needs a process to itself."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(cache / "triton")
    import torch

    from evolve.evaluator.formats.kernelbench import models

    torch.set_float32_matmul_precision("high")
    harness, program = load_harness(checkout), models.execute(source)
    model, inputs = program.ModelNew(*program.get_init_inputs()), program.get_inputs()
    _kept.update(harness=harness, program=program, model=model, inputs=inputs)
    lock = GpuLock(gpu.key)
    while_compiling(lock.released)
    torch.zeros(1, device="cuda")
    with lock.exclusive(), torch.no_grad():
        inputs = _inputs_on_gpu()
        outputs = [_as(model.cuda(), kind)(*inputs) for kind in (program.ModelNew, program.Model)]
        agree = torch.allclose(outputs[1], outputs[0], TOLERANCE, TOLERANCE)
        del inputs, outputs
        torch.cuda.empty_cache()
    return agree


def time_here(gpu: device.Card) -> list[float]:
    """The mean µs of `Model` and of `ModelNew`, in the process that has compiled them."""
    import torch

    time_it, program = _kept["harness"].time_execution_with_cuda_event, _kept["program"]
    with GpuLock(gpu.key).exclusive(), torch.no_grad(), contextlib.redirect_stdout(None):
        models = (_as(_kept["model"], kind) for kind in (program.Model, program.ModelNew))
        inputs = _inputs_on_gpu()
        times = [time_it(each, *inputs, num_trials=TRIALS, verbose=False) for each in models]
        del inputs
        torch.cuda.empty_cache()
    return [1e3 * fmean(trials) for trials in times]


def _inputs_on_gpu() -> list[Any]:
    return [each.cuda() if hasattr(each, "cuda") else each for each in _kept["inputs"]]


def _as(model: Any, kind: type) -> Any:
    """The two classes differ only in `forward`, and a large model takes long to build."""
    model.__class__ = kind
    return model


class Comparison:
    def __init__(self, checkout: Path, gpu: device.Card, problems: int, judges: int) -> None:
        self._checkout, self._gpu = checkout, gpu
        self._all_ready, self._judges = threading.Barrier(problems), threading.Semaphore(judges)

    def measure(self, path: Path) -> tuple[list[float], bool, Result]:
        problem = formats.find(str(path), precision="tf32")
        source = formats.get(problem.format).seeds(problem, self._gpu.short_name)["torch.compile"]
        with tempfile.TemporaryDirectory() as compiled:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                compiling = process.submit(compile_here, self._checkout, source, self._gpu, Path(compiled))
                self._wait_for_all(compiling)
                self._wait_for_all(timing := process.submit(time_here, self._gpu))
            agree, times = compiling.result(), timing.result()
            try:
                with self._judges, contextlib.closing(Evaluator(problem, self._gpu)) as judge:
                    with builds.cache(source, f"{judge.machine.name} {judge.machine.versions}") as cache:
                        shutil.copytree(compiled, cache, dirs_exist_ok=True)
                    return times, agree, judge.evaluate(Job(source))
            except UsageError as error:
                return times, agree, Result("infra_error", str(error))

    def _wait_for_all(self, own: Future[Any]) -> None:
        wait([own])
        self._all_ready.wait()


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--kernelbench-verified", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("names", nargs="*", help="problems such as 2/62, in place of the drawn ones")
    parser.add_argument("--judges", type=cli.count, default=3, help="how many judges hold GPU memory at once")
    options = parser.parse_args()
    checkout, gpu = options.kernelbench_verified.absolute(), device.find("auto")
    levels = [problems(checkout, level) for level in LEVELS]
    paths = {name: path for level in levels for name, path in level.items()}
    drawn = [name for level in levels for name in random.Random(SEED).sample(list(level), PER_LEVEL)]
    if unknown := set(options.names) - paths.keys():
        raise UsageError(f"There is no problem {min(unknown)}. Name one of level 2 or 3, such as 2/62.")
    if gpu == device.CPU:
        raise UsageError("The harness times with CUDA events. Run this on a machine with a GPU.")

    names, started, passed, close = options.names or drawn, time.monotonic(), 0, 0
    comparison, tables = (
        Comparison(checkout, gpu, len(names), options.judges),
        cli.Tables(gpu.name, options.json),
    )
    columns = "Eager", "Eager, harness", "Eager, ratio", "Compiled", "Compiled, harness", "Compiled, ratio"
    tables.table("Mean µs with TF32", "Problem", "Status", "Passes allclose", *columns, "Floor", "Reason")
    with ThreadPoolExecutor(len(names)) as pool:
        futures = {pool.submit(comparison.measure, paths[name]): name for name in names}
        for future in as_completed(futures):
            if error := future.exception():
                tables.row(futures[future], "the harness failed", *[None] * 8, repr(error))
                continue
            theirs, agree, result = future.result()
            ours = result.baseline_us, result.time_us
            rows = [(mine, other, mine and mine / other) for mine, other in zip(ours, theirs, strict=True)]
            floor = result.machine and result.machine.floor_us
            details = {"seconds": time.monotonic() - started, "samples": result.samples}
            tables.row(
                futures[future], result.status, agree, *rows[0], *rows[1], floor, result.reason, **details
            )
            passed += result.status == "ok"
            close += sum(bool(ratio and abs(ratio - 1) <= BAR) for *_, ratio in rows)
    tables.note(f"{passed} of {len(names)} pass, and {close} of {2 * len(names)} times are within {BAR:.0%}.")


if __name__ == "__main__":
    cli.run(main)
