"""Times vectorsum programs in this process, on one input, with no sandbox and no judge."""

from __future__ import annotations

import importlib.util
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from evolve.evaluator.ipc.calls import FLUSH_BYTES
from evolve.evaluator.tasks.vectorsum import RTOL, VectorSum
from evolve.export.launcher import inline
from evolve.programs import program

Kernel = Callable[[Any], torch.Tensor]


def load(source: str, folder: Path) -> Kernel:
    """From a file, since Triton reads a kernel's source from there."""
    path = folder / f"program_{program.digest(source)}.py"
    path.write_text(inline(source, current_stream=True), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    kernel: Kernel = module.custom_kernel
    return kernel


class Stopwatch:
    def __init__(self, device: str) -> None:
        task = VectorSum(torch.device(device))
        self._data = task.generate(task.benchmarks()[-1], seed=0)
        self._expected = task.reference(self._data).item()
        self._time = self._on_cpu
        if device == "cuda":
            self._flush = torch.empty(FLUSH_BYTES // 8, dtype=torch.int64, device=device)
            self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._time = self._on_gpu

    def sample(self, kernel: Kernel) -> float:
        """One call, in µs. A wrong sum is an error."""
        self._data[1].fill_(math.nan)
        output, us = self._time(kernel)
        if not math.isclose(total := output.item(), self._expected, rel_tol=RTOL):
            raise ValueError(f"got {total}, expected {self._expected}")
        return us

    def _on_gpu(self, kernel: Kernel) -> tuple[torch.Tensor, float]:
        torch.cuda.synchronize()
        self._flush.fill_(42)  # As the leaderboard does: L2 is left dirty, and the CPU does not wait.
        self._start.record()
        output = kernel(self._data)
        self._end.record()
        torch.cuda.synchronize()
        return output, self._start.elapsed_time(self._end) * 1e3

    def _on_cpu(self, kernel: Kernel) -> tuple[torch.Tensor, float]:
        started = time.perf_counter()
        output = kernel(self._data)
        return output, (time.perf_counter() - started) * 1e6
