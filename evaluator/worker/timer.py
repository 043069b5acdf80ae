"""One call of a kernel, timed as the leaderboard times it. This runs in the worker.

The timers take hold of the functions that they need when they are made, before the candidate is
imported, so that a candidate which patches torch or `time` changes nothing here.
"""

import ctypes
import resource
import time
from collections.abc import Callable
from typing import Any

import torch

from ..ipc import cuda
from ..ipc.calls import FLUSH_BYTES, Style
from ..protocol import Fault, Timing

LATE_CYCLES = 2_000_000  # About a millisecond, in which the host gets well ahead of the GPU.
GRAPH_CYCLES = 8_000_000  # Hides the host's time. The same for all, so the judge's clock can allow for it.
USUAL_PAGE_FAULTS = 100  # More than these in one call mean that the heap grew.
OWN = resource.RUSAGE_SELF

Tensor: Any = torch._C.TensorBase  # A C type, whose methods cannot be replaced.


class CpuTimer:
    def __init__(self) -> None:
        self._clock, self._usage = time.perf_counter_ns, resource.getrusage
        self._memcpy = ctypes.PyDLL(None).memcpy  # Holds the GIL: no Python thread sees the input arrive.
        self._memcpy.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._memcpy(Tensor.data_ptr(target), Tensor.data_ptr(source), Tensor.numel(source))

    def settle(self) -> None:
        """Wait for the device, and raise any error that it holds."""

    def run(
        self,
        kernel: Callable[[Any], Any],
        data: Any,
        live: torch.Tensor,
        staged: torch.Tensor,
        snapshot: Callable[[Any], None],
        style: Style,
    ) -> tuple[float, float, bool]:
        """Copy `staged` to `live`, where `data` lies, and call.

        Returns the time and the CPU time of the launch, in µs, and whether the heap grew.
        """
        clock, usage = self._clock, self._usage
        self.copy(live, staged)
        before, start = usage(OWN), clock()
        output = kernel(data)
        elapsed, after = (clock() - start) / 1e3, usage(OWN)
        snapshot(output)
        return elapsed, elapsed, after.ru_minflt - before.ru_minflt > USUAL_PAGE_FAULTS


class CudaTimer(CpuTimer):
    def __init__(self, timing: Timing) -> None:
        super().__init__()
        self._timing = timing
        self._event: Any = torch._C._CudaEventBase
        self._synchronize, self._sleep = torch._C._cuda_synchronize, torch._C._cuda_sleep
        self._empty, self._stream = torch.empty, torch.cuda.current_stream
        self._unpin = cuda.api().cuCtxResetPersistingL2Cache
        # Keep nothing on the GPU. A program's scratch buffers then lie where they do on the leaderboard,
        # and whether two counters share a slice of L2 can be worth 3%.
        self.settle()
        self._reserved_l2 = _reserved_l2()

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        Tensor.copy_(target, source)

    def settle(self) -> None:
        # A launch raises what an unchecked launch before it left behind.
        Tensor.fill_(self._empty(1, dtype=torch.int64, device="cuda"), 0)
        self._synchronize()

    def run(
        self,
        kernel: Callable[[Any], Any],
        data: Any,
        live: torch.Tensor,
        staged: torch.Tensor,
        snapshot: Callable[[Any], None],
        style: Style,
    ) -> tuple[float, float, bool]:
        clock, event, stream = self._clock, self._event, self._stream
        if style != "late":
            self.copy(live, staged)
        self._synchronize()
        self._unpin()
        # In the leaderboard's harness, the code that launches and records has just run, and is in the cache.
        Tensor.fill_(self._empty(1, dtype=torch.int64, device="cuda"), 1)
        event.record(event(enable_timing=True), stream())
        self._synchronize()
        start, end = event(enable_timing=True), event(enable_timing=True)
        timing = self._timing if style == "timed" else None
        if timing == "graph":
            self._sleep(GRAPH_CYCLES)
        # Flush L2 with dirty lines, and do not wait: the flush hides some of the CPU time of the launch.
        if timing in ("fill", "graph"):
            Tensor.fill_(self._empty(FLUSH_BYTES // 8, dtype=torch.int64, device="cuda"), 1)
        elif style == "late":
            self._sleep(LATE_CYCLES)
            self.copy(live, staged)

        event.record(start, first := stream())
        called = clock()
        output = kernel(data)
        returned = clock()
        event.record(end, last := stream())

        if timing == "wall":
            self._synchronize()
        waited = clock()
        snapshot(output)
        self.settle()
        if first != last:
            raise Fault("rejected", "changed the current CUDA stream, so the timer would miss its work")
        if _reserved_l2() != self._reserved_l2:
            raise Fault("rejected", "set aside L2 for persisting data, which changes the machine")
        us = (waited - called) / 1e3 if timing == "wall" else event.elapsed_time(start, end) * 1e3
        return us, (returned - called) / 1e3, False


def _reserved_l2() -> object:
    return cuda.api().cuCtxGetLimit(cuda.api().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE)
