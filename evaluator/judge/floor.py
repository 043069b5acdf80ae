"""Estimates the least time for a task from the bytes that its reference moves and the FLOPs that it does.

It tells a user how much there is to gain. A better algorithm can beat it, so no verdict rests on it.
"""

import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..closeness import tensors
from ..protocol import Machine, TaskFault
from ..task import Case, Task
from . import stats
from .trial import running

# These touch only part of their first argument: as much as they return, or as their last tensor holds.
GATHERS = {"embedding", "gather", "index", "index_select", "take"}
SCATTERS = {"index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"}
OVERWRITES = {"copy_", "fill_", "zero_"}
TF32 = "tf32"
Arithmetic = torch.dtype | str


class Traffic:
    """Bytes by storage. A view that is used twice counts once, and no storage counts for over its size."""

    def __init__(self) -> None:
        self._views: dict[tuple[int, int], dict[object, int]] = defaultdict(dict)

    def add(self, tensor: torch.Tensor, part: torch.Tensor | None = None) -> None:
        """Only as many bytes as `part` has are counted, if it is given."""
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._views[_storage(tensor)][view] = (tensor if part is None else part).nbytes

    def total(self) -> int:
        return sum(min(size, sum(views.values())) for (_, size), views in self._views.items())


class Work(TorchDispatchMode):
    """What a call must do, however well it is fused. The tensors that it makes on the way cost nothing."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # It imports Triton, which most judges never need.

        super().__init__()
        self.reads, self.writes, self.flops = Traffic(), Traffic(), Counter[Arithmetic]()
        self.bytes_read_again = 0
        self._formulas, self._made = flop_registry, set[tuple[int, int]]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        result, given = func(*args, **kwargs), _dense([args, kwargs])
        self._made |= set(map(_storage, _dense(result))) - set(map(_storage, given))
        if func.is_view or name.endswith("_like") or name.startswith("new_") or not given:
            return result
        read, target = _dense([args, {**kwargs, "out": None}]), kwargs.get("out", given[0])
        if name in GATHERS:
            self._count(self.reads, read.pop(0), result)
        elif name in SCATTERS:
            self._count(self.writes, read.pop(0), given[-1])
        elif func._schema.is_mutable:
            for tensor in _dense(target):
                self._count(self.writes, tensor)
        for tensor in read[name in OVERWRITES :]:
            self._count(self.reads, tensor)
        if name.startswith("_scaled_dot_product"):
            names = (argument.name for argument in func._schema.arguments)
            flops = _attention_flops(dict(zip(names, args, strict=False)) | kwargs, name.endswith("backward"))
            self.flops[_arithmetic(name, given[0])] += flops
        elif formula := self._formulas.get(func.overloadpacket):
            operands = {key: value for key, value in kwargs.items() if key != "out"}
            self.flops[_arithmetic(name, given[0])] += formula(*args, **operands, out_val=result)
        return result

    def _count(self, traffic: Traffic, tensor: torch.Tensor, part: torch.Tensor | None = None) -> None:
        if _storage(tensor) not in self._made:
            traffic.add(tensor, part)

    def returned(self, output: Any) -> None:
        for tensor in _dense(output):
            if _storage(tensor) in self._made:
                self.writes.add(tensor)


def _attention_flops(given: dict[str, Any], is_backward: bool) -> int:
    """torch's own formula ignores a causal mask, and up to 2.11 fails where heads share their keys."""
    *heads, rows, width = given["query"].shape
    *_, keys, value_width = given["value"].shape
    hidden = 0
    if given.get("is_causal"):  # Row i sees i + 1 keys.
        hidden = sum(range(max(0, keys - rows), keys))
    per_pair = 3 * width + 2 * value_width if is_backward else width + value_width
    return int(2 * math.prod(heads) * (rows * keys - hidden) * per_pair)


def estimate(task: Task, machine: Machine) -> Machine:
    """Add the floor, ranked over the cases as the score is, if the reference can be followed."""
    if task.traffic(task.ranked()[-1]):  # It states its own bytes, and calibration has used them.
        return replace(machine, bound="memory" if machine.floor_us else None)
    with contextlib.suppress(TaskFault, RuntimeError):
        costs = [_costs_us(count_work(task, case), task.device, machine) for case in task.ranked()]
        if all(times := list(map(_total_us, costs))):
            bound = max(costs[-1], key=costs[-1].__getitem__)
            return replace(machine, floor_us=stats.rank(times, task.ranking), bound=bound)
    return machine


def count_work(task: Task, case: Case) -> Work:
    with running(task, case):
        data, work = task.generate(case, 1), Work()
        with work:
            output = task.reference(data)
        work.returned(output)
        work.bytes_read_again = sum(each.nbytes for each in task.saved_for_backward(data))
    return work


def least_us(work: Work, device: torch.device, machine: Machine) -> float:
    return _total_us(_costs_us(work, device, machine))


def _total_us(costs: dict[str, float]) -> float:
    """Memory and arithmetic can overlap, so the slower of the two counts."""
    return costs["launches"] + max(costs["memory"], costs["arithmetic"])


def _costs_us(work: Work, device: torch.device, machine: Machine) -> dict[str, float]:
    cores = (machine.processors or 1) if device.type == "cpu" else 1  # The judge measures with one thread.
    moved = work.reads.total() + work.writes.total() + work.bytes_read_again
    memory_us = moved / (machine.read_bytes_per_us or cores * _core_rate())
    compute_us = sum(flops / (cores * _flops_per_us(kind, device)) for kind, flops in work.flops.items())
    return {"launches": machine.launch_us or 0, "memory": memory_us, "arithmetic": compute_us}


@functools.cache
def _flops_per_us(kind: Arithmetic, device: torch.device) -> float:
    """The rate of a large matrix product. Zeros draw the least power, so the clock is at its highest."""
    if device.type == "cpu":
        kind = torch.float64 if kind == torch.float64 else torch.float32  # Half floats may be emulated.
    elif kind not in (torch.float16, torch.float32, torch.float64):
        # On tensor cores the rate is in inverse proportion to the width, and TF32 takes four bytes.
        width = 4 if isinstance(kind, str) else kind.itemsize
        return _flops_per_us(torch.float16, device) * 2 / width
    assert isinstance(kind, torch.dtype)
    size = 256 if device.type == "cpu" else 8192 if kind == torch.float16 else 4096
    square = torch.zeros(size, size, dtype=kind, device=device)
    return 2 * size**3 / _best_us(lambda: square @ square, device)


@functools.cache
def _core_rate() -> float:
    """The bytes per µs that one CPU core reads from its caches, where a small task's data lies."""
    data = torch.ones(1 << 18)
    return data.nbytes / _best_us(data.sum, data.device)


def _best_us(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return 1e6 * min(times)


def _arithmetic(operation: str, operand: torch.Tensor) -> Arithmetic:
    if not (operand.is_cuda and operand.dtype == torch.float32):
        return operand.dtype
    backend = torch.backends.cudnn if "conv" in operation else torch.backends.cuda.matmul
    return TF32 if backend.allow_tf32 else torch.float32


def _dense(value: Any) -> list[torch.Tensor]:
    return [each for each in tensors(value) if each.layout == torch.strided]


def _storage(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
