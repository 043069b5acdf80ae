"""The job behind a patch's check: the step with or without the patch, in a fresh and seeded process."""

import math
import runpy
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..evaluator.formats.function import loading
from ..evaluator.protocol import Json
from ..evaluator.worker import peak_memory
from . import outcome, timeline, tracing
from .step import Step, repeat

SAMPLES = 20
FEWEST_PAIRS, MOST_PAIRS = 10, 200
COMPARISON_SECONDS = 20
Switch = Callable[[Sequence[str]], None]  # Patches the model with these kernels, and no others.


def run(
    step: Step, patch: str | None = None, use: Sequence[str] = (), nudge: float = 0, choose: bool = False
) -> Json:
    """The first step only shows which modules to patch, and the second is the one to compare.

    `use` names the kernels to take from the file `patch`. `nudge` first moves each weight by that share.
    With `choose`, it ends by finding which of the kernels help the step.
    """
    tracing.require_unpatched(step, calls := tracing.trace(step, ()))
    roots, device = tracing.outermost(calls), tracing.device_of(calls)
    device = torch.device("cuda") if not calls and torch.cuda.is_initialized() else device
    patcher: Any = runpy.run_path(patch)["_patch"] if patch else None

    def switch_to(names: Sequence[str]) -> None:
        for root in (models := roots or [torch.nn.Module()]):  # A step may run only plain functions.
            patcher.undo(root)
        for root in models:
            patcher.apply(root, names)

    if patcher:
        switch_to(use)
    if nudge:
        _nudge(roots, nudge)
    answer: Json = {"values": outcome.record(step, roots)}
    step()  # A compiled step compiles again here.
    answer["times"] = [step.time_us(), step.time_us(), *repeat(step.time_us, SAMPLES - 2)]
    with peak_memory.watch(answer, device):
        step()
    answer["device"] = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    answer["compiled"] = step.is_compiled
    if patcher:
        answer["ran"] = [name for name in use if any(patcher.ops[name].kernels.values())]
    if choose:
        answer["kept"] = _choose(step, answer["ran"], switch_to)
        for key, names in (("before", []), ("after", answer["kept"])):
            switch_to(names)
            answer[key] = _where_time_goes(step, patcher, device)
    return answer


def _nudge(roots: Sequence[torch.nn.Module], share: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for parameter in (each for root in roots for each in root.parameters() if each.is_floating_point()):
        signs = 2 * torch.randint(2, parameter.shape, generator=generator, dtype=torch.int8, device="cpu") - 1
        parameter.data.addcmul_(parameter.data, signs.to(parameter), value=share)


def _choose(step: Step, names: Sequence[str], switch_to: Switch) -> list[str]:
    """Keep each kernel, from the hottest, if the step is faster with it than with those kept so far."""
    torch._dynamo.config.recompile_limit += 2 * len(names)  # A compiled step compiles again for each mix.
    kept = list[str]()
    for name in names:
        if _is_faster(step, switch_to, [*kept, name], kept):
            kept.append(name)
    return kept


def _is_faster(step: Step, switch_to: Switch, ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """A sign test on pairs of steps. They take turns in one process, so the machine's drift hits both.

    That shows a small gain, but misstates its size, since each side inherits the other's heap.
    """

    def time_us(names: Sequence[str]) -> float:
        switch_to(names)
        step()
        return step.time_us()

    wins, deadline, lead = 0, math.inf, 0.0
    for count in range(1, MOST_PAIRS + 1):
        wins += time_us(ours) < time_us(theirs) if count % 2 else time_us(theirs) > time_us(ours)
        lead = (2 * wins - count) / math.sqrt(count)  # In standard deviations of a fair coin's.
        deadline = min(deadline, time.monotonic() + COMPARISON_SECONDS)  # From after any compilation.
        if count >= FEWEST_PAIRS and (abs(lead) > 3 or time.monotonic() > deadline):
            break
    return lead > 2


def _where_time_goes(step: Step, patcher: Any, device: torch.device) -> Json:
    places = {
        (op.verified["function"]["home"], op.verified["name"]) for op in patcher.ops.values() if op.original
    }
    functions = [loading.load(f"{home}:{name}").target for home, name in places]
    times = timeline.record(step, functions, device)
    return {name: time_us / times.step_us for name, time_us in times.by_layer().items()}
