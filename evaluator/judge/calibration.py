"""What the judge measures of its machine when it starts: above all, the floor that no kernel can beat."""

import contextlib
import os
import platform
import re
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from statistics import median

import torch

from ..device import CPU, Card
from ..ipc import cuda
from ..ipc.calls import FLUSH_BYTES
from ..protocol import Machine
from ..task import Task

CORE_BYTES_PER_US = 500_000  # More than any CPU core reads from its L2.


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "kernel-evolve"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def calibrate(card: Card, task: Task | None = None) -> Machine:
    machine = Machine(card.short_name, _cpu_name() if card == CPU else card.name, card.key, versions())
    if card == CPU:
        return replace(machine, architecture=platform.machine(), processors=len(os.sched_getaffinity(0)))
    properties = torch.cuda.get_device_properties(0)
    flush = torch.empty(FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")
    large = torch.rand(min(properties.total_memory // 32, 1 << 30), device="cuda")
    launch_us = _time_us(lambda: torch.cuda._sleep(0), flush)
    half = large[: len(large) // 2]
    # The difference of two sizes leaves out what a launch and the L2 flush's dirty lines cost.
    read_rate = half.nbytes / (_time_us(large.sum, flush) - _time_us(half.sum, flush))
    traffic = task.traffic(task.benchmarks()[-1]) if task else None
    return replace(
        machine,
        versions=machine.versions | {"driver": str(cuda.call("cuDriverGetVersion"))},
        architecture=f"sm_{properties.major}{properties.minor}",
        processors=properties.multi_processor_count,
        l2_bytes=properties.L2_cache_size,
        peak_bytes_per_us=_attribute("MEMORY_CLOCK_RATE") * 2e-3 * _attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        read_bytes_per_us=read_rate,
        launch_us=launch_us,
        hidden_us=_time_us(lambda: flush.fill_(1), flush),
        floor_us=launch_us + sum(traffic) / read_rate if traffic else None,
    )


def _cpu_name() -> str:
    """The name is part of a machine's identity, so that two kinds of CPU do not share a baseline."""
    models = re.findall(r"(?m)^(?:model name|CPU part)\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"CPU ({', '.join([*models[:1], torch.backends.cpu.get_cpu_capability()])})"


def least_possible_us(machine: Machine, traffic: tuple[int, int] | None) -> float:
    """The time at the memory's peak rate, with as many writes left in L2 as fit. No kernel is faster."""
    if not traffic:
        return 0.0
    reads, writes = traffic
    if not (machine.peak_bytes_per_us and machine.l2_bytes):
        return reads / (CORE_BYTES_PER_US * (machine.processors or 1))
    unflushed = max(0, machine.l2_bytes - FLUSH_BYTES // 2)  # What the flush may miss of a very large L2.
    return (reads - unflushed + max(0, writes - machine.l2_bytes)) / machine.peak_bytes_per_us


def _attribute(name: str) -> int:
    key = getattr(cuda.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(cuda.call("cuDeviceGetAttribute", key, 0))


def _time_us(work: Callable[[], object], flush: torch.Tensor) -> float:
    times: list[float] = []
    for _ in range(11):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.fill_(1)
        flush.fill_(1)
        start.record()
        work()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return median(times)
