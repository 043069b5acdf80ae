"""Times a patched Llama's training step against `torch.compile` and Liger, and follows its loss in training.

PATCH is what `evolve export --as patch` wrote for programs/smollm_step.py:step, as docs/whole-model.md
describes. Each contender has one process. They compile side by side, and are then timed in turn.
On a GPU it needs `liger-kernel`. Without one, the model is tiny and Liger is left out, which only shows that
the script works.
"""

import contextlib
import importlib
import multiprocessing
import runpy
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from evolve.evaluator.protocol import UsageError

from ..helpers import cli

WARM_UP, SAMPLES, BATCHES = 2, 8, 8
EAGER, LIGER, PATCHED = "Eager", "Liger", "Patched"
PLAIN, COMPILED, BY_BLOCK = "", "compiled", "compiled by block"
Contender = tuple[str, str]  # Whose kernels, and how the model is compiled.
Losses = list[list[float]]  # By seed and by step.


class Trainer:
    """One contender's model. Each method ends by freeing the GPU's memory, since not all fit at once."""

    def __init__(self, contender: Contender, patch: Path) -> None:
        kernels, form = contender
        self.program: Any = importlib.import_module(f"{__package__}.programs.smollm_step")
        if kernels == LIGER:
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        self.plain, self.ops = self.program.build(), {}
        if kernels == PATCHED:
            if not (names := runpy.run_path(str(patch)))["patch"](self.plain):
                raise UsageError(
                    f"{patch} swaps none of the model's layers. Export it for smollm_step.py:step."
                )
            self.ops = names["_patch"].ops
        self.model = torch.compile(self.plain) if form == COMPILED else self.plain
        if form == BY_BLOCK:  # Its attention then gets no mask, and can skip what is causal.
            for block in self.plain.model.layers:
                block.compile()
            self.plain.loss_function = torch.compile(self.plain.loss_function)

    def warm_up(self) -> list[str]:
        """Returns which of the patch's kernels ran."""
        self.program.both_passes(self.model, self.program.batch())
        self._free()
        return [name for name, op in self.ops.items() if any(op.kernels.values())]

    def time_steps(self) -> tuple[list[float], float | None]:
        """Each step's ms, and the peak GB on a GPU."""
        tokens, times, on_gpu = self.program.batch(), [], self.program.ON_GPU
        for number in range(WARM_UP + SAMPLES):
            if on_gpu and number == WARM_UP:
                torch.cuda.reset_peak_memory_stats()
            started = time.perf_counter()
            self.program.both_passes(self.model, tokens)
            if on_gpu:
                torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - started))
        peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None
        self._free()
        return times[WARM_UP:], peak

    def train(self, seeds: int, steps: int) -> Losses:
        losses = [self._train(seed, steps) for seed in range(seeds)]
        self._start_from(0)
        self._free()
        return losses

    def _train(self, seed: int, steps: int) -> list[float]:
        self._start_from(seed)
        optimizer, losses = torch.optim.AdamW(self.plain.parameters(), 3e-4, fused=True), []
        batches = [self.program.batch(seed * BATCHES + number) for number in range(BATCHES)]
        for number in range(steps):
            losses.append(self.program.both_passes(self.model, batches[number % BATCHES]).detach())
            optimizer.step()
        return torch.stack(losses).tolist()

    def _start_from(self, seed: int) -> None:
        """In place, so that nothing compiles again."""
        self.plain.load_state_dict(self.program.build(seed).state_dict())

    def _free(self) -> None:
        self.plain.zero_grad()
        if self.program.ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


_trainers: list[Trainer] = []  # In a contender's process, its one trainer.


def _start(contender: Contender, patch: Path) -> None:
    _trainers.append(Trainer(contender, patch))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_trainers[0], method)(*arguments)


class Remote:
    """A `Trainer` in a process of its own, since both Liger and a patch rebind functions for good."""

    def __init__(self, contender: Contender, patch: Path, stack: contextlib.ExitStack) -> None:
        self._pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.started = self._pool.submit(_start, contender, patch)

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self._pool.submit(_call, method, *arguments)


def label(contender: Contender) -> str:
    return ", ".join(filter(None, contender))


def compare_times(
    remotes: dict[Contender, Remote], ran: dict[Contender, list[str]], rounds: int, tables: cli.Tables
) -> Contender:
    """Returns the faster of the patched contenders."""
    turns = [{c: remotes[c].ask("time_steps").result() for c in ran} for _ in range(rounds)]
    times = {c: median(ms for turn in turns for ms in turn[c][0]) for c in ran}
    tables.table("Forward, loss and backward", "Model", "Step, ms", "Peak memory, GB", "Kernels that ran")
    for c in ran:
        by_round = [median(turn[c][0]) for turn in turns]
        tables.row(label(c), times[c], turns[0][c][1], ", ".join(ran[c]), by_round=by_round)
    ours, theirs = (
        min((c for c in times if (c[0] == PATCHED) == side), key=times.__getitem__) for side in (True, False)
    )
    tables.note(f"{label(ours)} is {times[theirs] / times[ours]:.3f} times as fast as {label(theirs)}.")
    return ours


def compare_losses(training: dict[Contender, Future[Losses]], tables: cli.Tables) -> None:
    eager = training.pop((EAGER, PLAIN)).result()
    tables.table(f"The loss over {len(eager[0])} steps", "Model", "Mean absolute difference from eager's")
    for contender, runs in training.items():
        pairs = zip(runs.result(), eager, strict=True)
        by_seed = [fmean(abs(a - b) for a, b in zip(*pair, strict=True)) for pair in pairs]
        tables.row(label(contender), fmean(by_seed), by_seed=by_seed)


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("patch", type=Path, metavar="PATCH")
    parser.add_argument("--rounds", type=cli.count, default=3, help=f"turns of {SAMPLES} timed steps")
    parser.add_argument("--seeds", type=cli.count, default=3, help="of the training runs")
    parser.add_argument("--steps", type=cli.count, default=200, help="of AdamW")
    parser.add_argument("--no-training", action="store_true", help="only time the step")
    parser.add_argument(
        "--overlap",
        action="store_true",
        help="train the eager model while the others compile, which may mislead their autotuners",
    )
    options, on_gpu = parser.parse_args(), torch.cuda.is_available()
    if not options.patch.is_file():
        raise UsageError(f"There is no file {options.patch}. Write it with `evolve export --as patch`.")
    tables = cli.Tables(torch.cuda.get_device_name() if on_gpu else "CPU", options.json)
    contenders = [(name, c) for name in (EAGER, *[LIGER] * on_gpu, PATCHED) for c in (PLAIN, COMPILED)]
    contenders.append((EAGER, BY_BLOCK))
    training: dict[Contender, Future[Losses]] = {}

    with contextlib.ExitStack() as stack:
        remotes = {contender: Remote(contender, options.patch, stack) for contender in contenders}
        for remote in remotes.values():
            remote.started.result()
        warming = {c: remotes[c].ask("warm_up") for c in contenders if c[1]}
        for contender in (c for c in contenders if not c[1]):  # One at a time, for the memory.
            warming[contender] = remotes[contender].ask("warm_up")
            warming[contender].result()
        if options.overlap and not options.no_training:
            training[EAGER, PLAIN] = remotes[EAGER, PLAIN].ask("train", options.seeds, options.steps)
            training[EAGER, PLAIN].result()
        for contender in [
            c for c in contenders if isinstance(warming[c].exception(), torch.OutOfMemoryError)
        ]:
            warming[contender] = remotes[contender].ask("warm_up")  # This time it has the GPU to itself.
            warming[contender].exception()
        failures = {c: error for c in contenders if (error := warming[c].exception())}
        ran = {c: warming[c].result() for c in contenders if c not in failures}
        best = compare_times(remotes, ran, options.rounds, tables)
        for contender, error in failures.items():
            tables.note(f"{label(contender)} is left out, since it fails: {str(error)[:500]}")
        if not options.no_training:
            for contender in {(EAGER, PLAIN), (EAGER, COMPILED), best} - training.keys():
                training[contender] = remotes[contender].ask("train", options.seeds, options.steps)
            compare_losses(dict(sorted(training.items())), tables)


if __name__ == "__main__":
    cli.run(main)
