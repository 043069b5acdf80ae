"""Runs a step under torch's profiler, and gives each moment of it to the call that caused it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from . import tracing
from .step import Step, repeat
from .tracing import Call, name_of

SAMPLES = 5
STEP, NODE = "evolve step", "autograd::engine::evaluate_function"


@dataclass(frozen=True)
class Timeline:
    step_us: float  # Without the profiler.
    calls: list[Call]  # Of one step. Their times add up to no more than `step_us`.
    busy: float  # The share of the step in the GPU's kernels. On the CPU, that in layers and operators.

    def by_layer(self) -> dict[str, float]:
        times = dict.fromkeys((name_of(call.kind) for call in self.calls), 0.0)
        for call in self.calls:
            times[name_of(call.kind)] += call.forward_us + call.backward_us
        return times


class Sample(NamedTuple):
    calls: list[Call]
    rest_us: list[float]  # Outside any call: in Python alone, and in operators or kernels.


def record(step: Step, functions: Sequence[Any], device: torch.device) -> Timeline:
    with torch.compiler.set_stance("force_eager"):
        step()
        step_us = median(repeat(step.time_us, SAMPLES))
    on_gpu = device.type == "cuda"
    samples = repeat(lambda: _profiled(step, functions, on_gpu), SAMPLES)
    # Another process can stall any one call, so each gets its median over the steps that made the same calls.
    calls = samples[0].calls
    alike = [sample for sample in samples if _outline(sample.calls) == _outline(calls)]
    for call, twins in zip(calls, zip(*(sample.calls for sample in alike), strict=True), strict=True):
        call.forward_us = median(each.forward_us for each in twins)
        call.backward_us = median(each.backward_us for each in twins)
    idle_us, outside_us = map(median, zip(*(sample.rest_us for sample in alike), strict=True))
    busy_us = outside_us + sum(call.forward_us + call.backward_us for call in calls)
    # The profiler slows the CPU, and leaves the GPU's kernels as they are.
    scale = step_us / max(busy_us + idle_us, step_us if on_gpu else 1)
    for call in calls:
        call.forward_us, call.backward_us = scale * call.forward_us, scale * call.backward_us
    return Timeline(step_us, calls, scale * busy_us / step_us)


def _outline(calls: list[Call]) -> list[Any]:
    return [(call.kind, call.shapes) for call in calls]


def _profiled(step: Step, functions: Sequence[Any], on_gpu: bool) -> Sample:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    profiler = profile(activities=activities, acc_events=True)  # Without this flag, torch 2.11 warns.

    def profiled_step() -> None:
        with profiler, tracing.scope(STEP):
            step()

    calls = tracing.trace(profiled_step, functions)
    return Sample(calls, _attribute(profiler.events() or [], calls, on_gpu))


def _attribute(events: Sequence[Any], calls: list[Call], on_gpu: bool) -> list[float]:
    """A node of the backward pass belongs to the innermost call that was running when autograd made it."""
    on_host = [each for each in events if each.device_type.name == "CPU"]
    ranges = {each.id: calls[int(each.name[len(tracing.CALL) :])] for each in on_host if _is_call(each)}
    makers = {  # Events come by their start, so an inner call overwrites its parent.
        (each.thread, number): ranges[each.id]
        for each in filter(_is_call, on_host)
        for number in ranges[each.id].nodes
    }
    rest_us = [0.0, 0.0]
    waiting: list[tuple[Any, Call | None, bool]] = [(e, None, False) for e in on_host if not e.cpu_parent]
    while waiting:
        event, call, is_backward = waiting.pop()
        if event.name == tracing.OVERHEAD:
            continue
        if _is_call(event):
            call = ranges[event.id]
            call.operators = {each.name for each in event.cpu_children if each.name.startswith("aten::")}
        elif event.name.startswith(NODE):
            call, is_backward = makers.get((event.fwd_thread, event.sequence_nr)), True
            for each in call.lineage() if call else ():
                each.has_backward = True
        time_us = _kernels_us(event) if on_gpu else max(event.self_cpu_time_total, 0)
        if call and is_backward:  # A checkpointed layer also runs its forward pass again here.
            call.backward_us += time_us
        elif call:
            call.forward_us += time_us
        else:
            rest_us[on_gpu or is_backward or event.name.startswith("aten::")] += time_us
        waiting += [(child, call, is_backward) for child in event.cpu_children]
    return rest_us


def _is_call(event: Any) -> bool:
    return bool(event.name.startswith(tracing.CALL))


def _kernels_us(event: Any) -> float:
    """A range that the user has named shows on the GPU too, under the same name, and is no kernel."""
    return float(sum(kernel.duration for kernel in event.kernels if kernel.name != event.name))
