"""The job behind `evolve profile`: where a step's time goes, and which layers are worth a search."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..evaluator import device as devices
from ..evaluator.formats import layer, sources
from ..evaluator.formats.function import embedding, loading
from ..evaluator.judge import calibration
from ..evaluator.protocol import Json, Machine, UsageError
from . import groups, tasks, timeline, tracing
from .attributes import Attributes
from .groups import Group, Groups
from .step import Step, repeat
from .timeline import Timeline
from .tracing import name_of

EXAMPLE_STEPS = 3
LEAST_GAIN = 0.005  # Of the step.
NEAR_THE_FLOOR = 1.2
CPU_BOUND = 0.7  # A step that is busy for less of its time than this mostly waits for the CPU.
LIBRARY_CALLS = frozenset(
    f"aten::{name}"
    for name in (
        *("linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"),
        *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    )
)
VIEWS = frozenset(f"aten::{name}" for name in ("view", "reshape", "flatten", "t", "transpose", "to"))


def run(step: Step, include: list[str], output: str | None) -> Json:
    """With `output`, an empty folder, it writes the tasks there."""
    included = {text: _find(text) for text in include}
    functions = [each for each in dict.fromkeys(included.values()) if not isinstance(each, type)]
    with (attributes := Attributes()).watching():
        calls = tracing.trace(step, functions)
    tracing.require_layers(step, calls)
    for text, each in included.items():
        if not any(groups.is_included(call.kind, [each]) for call in calls):
            raise UsageError(f"{step.text} was not seen to call {text}. Check --include.")
    attributes.compare(tracing.outermost(calls))
    device = tracing.device_of(calls)
    times = timeline.record(step, functions, device)
    found = Groups(times.calls, included.values(), attributes)
    repeat(lambda: tracing.trace(step, functions, found.keep_example), EXAMPLE_STEPS)
    machine = _estimate_floors(found, device)

    obstacles = {group: _obstacle(group, times, included) for group in found}
    chosen = sorted((group for group in found if not obstacles[group]), key=lambda group: -group.gain_us)
    written, names = dict[Group, str](), Counter[str]()
    for group in chosen:
        try:
            problem = tasks.make(group, step, device, max(group.gain_us / times.step_us, LEAST_GAIN))
        except UsageError as error:
            obstacles[group] = str(error)
            continue
        names[stem := sources.safe_name(problem.name)] += 1
        name = stem if names[stem] == 1 else f"{stem}_{names[stem]}"
        written[group] = f"{len(written) + 1:02}-{name}"
        if output:
            layer.write(replace(problem, name=name), Path(output, written[group]))
    rows = [
        _row(kind, times, [group for group in found if group.kind is kind], obstacles, written)
        for kind in dict.fromkeys(call.kind for call in times.calls)
    ]
    return {
        "step_us": times.step_us,
        "layers": sorted(rows, key=lambda row: -row["share"]),
        "gpu": machine.gpu,
        "device": machine.name,
        "busy": times.busy,
        "cpu_bound": times.busy < CPU_BOUND,
        "compiled": step.is_compiled,
    }


def _find(text: str) -> Any:
    """A class of Module, or a function."""
    if ":" not in text:
        raise UsageError(
            f"--include takes MODULE:NAME, such as model:Block or model:rotary, and not {text!r}."
        )
    target = loading.load(text).target
    if embedding.is_module(target):
        return type(target)
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        return target
    return loading.find(text).target


def _estimate_floors(found: Groups, device: torch.device) -> Machine:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    card = devices.Card(torch.cuda.get_device_name(), "") if device.type == "cuda" else devices.CPU
    machine, threads = calibration.calibrate(card), torch.get_num_threads()
    if device.type == "cpu":  # The floor is the rate of one core, times the cores in use.
        machine = replace(machine, processors=threads)
        torch.set_num_threads(1)
    for group in found:
        group.floor_us = groups.estimate_floor(group, device, machine)
    torch.set_num_threads(threads)
    return machine


def _obstacle(group: Group, times: Timeline, included: dict[str, Any]) -> str | None:
    """Why the group is not worth a search. One that `--include` names is taken if at all possible."""
    if argument := group.form.unsupported:
        remedy = " Turn the cache off, as with use_cache=False." * ("cache" in argument.lower())
        return f"It takes a {argument}, and a kernel takes only tensors and plain values.{remedy}"
    if not group.examples:
        return "Its arguments or its attributes change from one step to the next."
    if groups.is_included(group.kind, included.values()):
        return None
    if _is_a_library_call(group):
        return "It is one call of a tuned library."
    if not group.floor_us:
        return "It moves no data, or does not run by itself."
    if group.time_us < NEAR_THE_FLOOR * group.floor_us:
        return "It is near its floor."
    return "It has little to gain." if group.gain_us < LEAST_GAIN * times.step_us else None


def _is_a_library_call(group: Group) -> bool:
    operators = {name for call in group.calls for name in call.operators} - VIEWS
    return len(operators) == 1 and operators <= LIBRARY_CALLS


def _row(
    kind: Any,
    times: Timeline,
    own: list[Group],
    obstacles: dict[Group, str | None],
    written: dict[Group, str],
) -> Json:
    calls = [call for call in times.calls if call.kind is kind]
    forward_us, backward_us = sum(c.forward_us for c in calls), sum(c.backward_us for c in calls)
    floored = [group for group in own if group.floor_us]
    floor_us = sum(group.floor_us or 0 for group in floored)
    left_out = [obstacles[group] for group in sorted(own, key=lambda group: -group.time_us)]
    return {
        "name": name_of(kind),
        "calls": len(calls),
        "share": min(1.0, (forward_us + backward_us) / times.step_us),
        "forward_us": forward_us,
        "backward_us": backward_us,
        "times_the_floor": sum(group.time_us for group in floored) / floor_us if floored else None,
        "gain": sum(group.gain_us for group in floored) / times.step_us if floored else None,
        "tasks": sorted(written[group] for group in own if group in written),
        "left_out": next(filter(None, left_out), None) if own else _advice(kind, calls),
    }


def _advice(kind: Any, calls: list[tracing.Call]) -> str:
    if not any(call.operators for call in calls):
        return "It only calls other layers."
    if all(not call.parent or call.parent.kind is torch._dynamo.OptimizedModule for call in calls):
        return "It is the whole model. --include can name a function that it calls, such as its loss."
    return f"It calls other layers. To take them as one: --include {kind.__module__}:{name_of(kind)}"
