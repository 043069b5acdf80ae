"""Searches five layers with no model, and times each export beside `torch.compile`, outside evolve.

The layers are in programs/layers.py. The profile's figure is the sum of the kernels' times for a call, in
calls that follow each other. `triton.testing.do_bench` flushes L2 before each call. It needs a GPU.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from torch.profiler import ProfilerActivity, profile

from evolve.evaluator import device
from evolve.evaluator.protocol import Json, UsageError

from ..helpers import cli
from ..helpers.programs import ROOT

PROGRAMS = Path(__file__).resolve().parent / "programs"
LAYERS = {  # The shapes of each layer's arguments, which are all in bfloat16.
    "add_layer_norm": [[16_384, 576], [16_384, 576], [576]],
    "softmax": [[4096, 32_768]],
    "group_norm_silu": [[16, 512, 64, 64]],
    "mean_square": [[65_536, 1024]],
    "rotary": [[16, 1024, 32, 64], [1024, 64], [1024, 64]],
}
ROUNDS, PROFILED = 5, 20


def search(name: str, budget: str, folder: Path) -> Json:
    """Run and export as a user does, and return what `show --json` says. The output goes to NAME.log."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])}
    with (folder / f"{name}.log").open("w") as log:

        def evolve(*arguments: str, output: object = log) -> str:
            command = [sys.executable, "-m", "evolve", *arguments, "--runs-dir", str(folder / name)]
            return subprocess.run(
                command, cwd=PROGRAMS, env=environment, stdout=output, stderr=log, text=True, check=True
            ).stdout

        arguments = ", ".join(f"bf16{shape}" for shape in LAYERS[name])
        evolve(
            "run", "--task", f"layers:{name}", "--args", arguments, "--budget", budget, "--proposers", "tuner"
        )
        evolve("export", "--as", "op", "-o", str(folder / f"fast_{name}.py"))
        return json.loads(evolve("show", "--json", output=subprocess.PIPE))


def by_profile(call: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(PROFILED):
            call()
        torch.cuda.synchronize()
    return sum(each.self_device_time_total for each in profiled.key_averages()) / PROFILED


def by_do_bench(call: Callable[[], object]) -> float:
    return 1e3 * importlib.import_module("triton.testing").do_bench(call, return_mode="median")


def measure(name: str) -> dict[str, list[float]]:
    """By each method, the median µs of `torch.compile` and of the export, which take turns."""
    original, fast = (getattr(importlib.import_module(module), name) for module in ("layers", f"fast_{name}"))
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in LAYERS[name]]
    calls = [partial(each, *inputs) for each in (torch.compile(original), fast)]
    torch.testing.assert_close(calls[1](), calls[0](), rtol=0.03, atol=0.03)
    if reason := fast.why_original(*inputs):
        raise UsageError(f"The export does not run its kernel: {reason}.")
    times = {}
    for method, timer in (("profile", by_profile), ("do_bench", by_do_bench)):
        rounds = [list(map(timer, calls)) for _ in range(ROUNDS)]
        times[method] = list(map(median, zip(*rounds, strict=True)))
    return times


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=f"of {', '.join(LAYERS)}; all by default")
    parser.add_argument("--budget", default="1m", help="for each search")
    parser.add_argument("--together", action="store_true", help="run the searches side by side, on one GPU")
    parser.add_argument("--runs-dir", type=Path, help="keep the runs, their logs and the exports here")
    options = parser.parse_args()
    if unknown := set(names := options.layers or list(LAYERS)) - set(LAYERS):
        raise UsageError(f"There is no layer {min(unknown)}. Choose from: {', '.join(LAYERS)}.")
    if not (cards := device.cards()):
        raise UsageError("Kernels are generated only for a GPU. Run this on a machine with one.")
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.runs_dir or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(len(names) if options.together else 1) as threads:
            searches = {name: threads.submit(search, name, options.budget, folder) for name in names}
        sys.path[:0] = [str(folder), str(PROGRAMS)]
        report(searches, folder, cli.Tables(cards[0].name, options.json))


def report(searches: dict[str, Future[Json]], folder: Path, tables: cli.Tables) -> None:
    tables.table(
        "The seeds and the winner, as evolve timed them", "Layer", "Program", "Status", "µs", "Reason"
    )
    for name, done in searches.items():
        if done.exception():
            tables.row(name, None, "failed", None, (folder / f"{name}.log").read_text()[-400:])
            continue
        candidates, best = done.result()["candidates"], done.result()["best"]
        for each in (each for each in candidates if each["origin"] == "seed"):
            tables.row(name, each["note"], each["status"], each["time_us"], each["reason"])
        tables.row(
            name, f"The best of {len(candidates)}: {best['note']}", best["status"], best["time_us"], None
        )

    gains: dict[str, list[float]] = {}
    tables.table("Outside evolve, µs", "Layer", "By", "torch.compile", "The export", "Gain")
    for name in (name for name, done in searches.items() if not done.exception()):
        try:
            times = measure(name)
        except Exception as error:  # noqa: BLE001 - the other layers are still worth their figures
            tables.row(name, f"failed: {error!r}"[:400], None, None, None)
            continue
        for method, (compiled, exported) in times.items():
            gains.setdefault(method, []).append(compiled / exported)
            tables.row(name, method, compiled, exported, compiled / exported)
    for method, each in gains.items():
        summary = f"the geometric mean is {geometric_mean(each):.3f} and the least gain is {min(each):.3f}"
        tables.note(f"By {method}, over {len(each)} of {len(searches)} layers, {summary}.")


if __name__ == "__main__":
    cli.run(main)
