"""Checks and times one problem with the functions of KernelBench-Verified's eval.py, in a process of its own.

It holds the GPU lock only while it uses the GPU, and not while it builds a model, draws inputs or compiles.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from evolve.evaluator.device import Card
from evolve.evaluator.judge.gpu_lock import GpuLock

from ..accuracy.kernelbench_verified import load_harness
from .compiling import while_compiling

SEED, TRIALS = 42, 100  # The harness's own.


@dataclass(frozen=True)
class Measurement:
    eager_us: float | None = None
    compiled_us: float | None = None
    export_us: float | None = None  # Only if the export is right.
    remark: str = ""


class Trial:
    def __init__(self, checkout: Path, problem: Path, lock: GpuLock, device: str) -> None:
        self.harness, self.lock, self.device = load_harness(checkout), lock, device
        self.context: dict[str, Any] = {}
        kind, get_init_inputs, get_inputs = self.harness.load_original_model_and_inputs(
            problem.read_text(), self.context
        )
        self.harness.set_seed(SEED)
        self.init_inputs = get_init_inputs()
        self.model = self._build(kind)
        self.harness.set_seed(SEED)
        self.inputs = get_inputs()

    def baselines(self) -> Measurement:
        import torch

        with self._on_gpu(self.model), torch.no_grad():
            found = Measurement(eager_us=self._time(self.model))
            try:
                return replace(found, compiled_us=self._time(torch.compile(self.model)))
            except Exception as error:  # noqa: BLE001 - a cell of the table
                return replace(found, remark=f"torch.compile fails: {error!r:.200}.")

    def export_us(self, export: Path, hidden: str) -> float:
        """Raises an error if the export is wrong."""
        # The harness runs a string, but Triton reads a kernel's text from its file.
        sys.path.insert(0, str(export.parent))
        kind = self.harness.load_custom_model(f"from {export.stem} import ModelNew", self.context)
        harness, models, said = self.harness, (self.model, self._build(kind)), dict[str, Any]()
        with self._on_gpu(*models):
            result = harness.run_and_check_correctness(
                *models, lambda: self.inputs, said, 1, device=self.device
            )
        if not result.correctness:
            raise ValueError(f"wrong on the problem's own inputs: {said}")
        drawn = harness.load_hidden_inputs(hidden)
        harness.load_hidden_inputs = lambda _: drawn  # Drawn before the lock is taken.
        with self._on_gpu(*models):
            if not harness.run_hidden_correctness_check(*models, hidden, said, device=self.device):
                raise ValueError(f"wrong on the hidden inputs: {said}")
            return self._time(models[1])  # With autograd on, as the harness times a solution.

    def _build(self, kind: Any) -> Any:
        import torch

        with torch.no_grad():
            self.harness.set_seed(SEED)
            return kind(*self.init_inputs)

    @contextlib.contextmanager
    def _on_gpu(self, *models: Any) -> Iterator[None]:
        import torch

        with self.lock.exclusive():
            for model in models:
                model.to(device=self.device, dtype=torch.float32)
            yield
            torch.cuda.empty_cache()

    def _time(self, model: Any) -> float:
        inputs = [self.harness._process_input_tensor(each, self.device) for each in self.inputs]
        timer = self.harness.time_execution_with_cuda_event
        return 1e3 * fmean(timer(model, *inputs, num_trials=TRIALS, verbose=False, device=self.device))


def measure(
    checkout: Path,
    name: str,
    problem: Path,
    export: Path | None,
    gpu: Card,
    seconds: int,
    device: str = "cuda",
) -> Measurement:
    """The baselines come first, so that nothing which the export sets can change them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    os.dup2(2, 1)  # Out of the table's way.
    signal.alarm(seconds)
    import torch

    torch.set_float32_matmul_precision("high")
    lock = GpuLock(gpu.key)
    while_compiling(lock.released)
    torch.zeros(1, device=device)
    trial = Trial(checkout, problem, lock, device)
    found = trial.baselines()
    if export is None:
        return found
    try:
        if not (hidden := trial.harness.get_hidden_test_path(*map(int, name.split("/")))):
            raise FileNotFoundError("the checkout has no hidden inputs for it")
        return replace(found, export_us=trial.export_us(export, hidden))
    except Exception as error:  # noqa: BLE001 - a cell of the table
        return replace(found, remark=f"{found.remark} {type(error).__name__}: {error!s:.300}")
