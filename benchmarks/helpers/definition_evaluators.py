"""Runs one solution through SOL-ExecBench's or FlashInfer-Bench's own evaluator, in a process of its own.

It prints the project's trace of each workload as a line of JSON. It shares the GPU while it checks, has the
GPU to itself while it times, and lets go of it while `torch.compile` works.
"""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from evolve.evaluator.formats.sol_execbench.workloads import SOL
from evolve.evaluator.judge.gpu_lock import GpuLock

from .compiling import while_compiling

FEW_SAMPLES = {"warmup_runs": 1, "iterations": 5, "num_trials": 1}


@dataclass(frozen=True)
class Job:
    project: str
    root: str  # The problem's folder, or the trace set.
    definition: str
    solution: str
    card: str
    seconds: int
    cuda_events: bool
    first: int | None
    slow: bool = False
    compiles: bool = False


class Turns:
    """The GPU lock, with a limit on the time between two changes of it, so that a hang holds nobody up."""

    def __init__(self, card: str, seconds: int) -> None:
        self.lock, self._seconds = GpuLock(card), seconds
        signal.alarm(seconds)

    @contextlib.contextmanager
    def under(self, hold: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        signal.alarm(0)
        try:
            with hold:
                self._resume()
                try:
                    yield
                finally:
                    signal.alarm(0)
        finally:
            self._resume()

    def _resume(self) -> None:
        signal.alarm(self._seconds)
        # A wait leaves a cancelled timer behind, and SOL-ExecBench takes a new thread for cheating.
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and thread.finished.is_set():
                thread.join()


class SolExecBench:
    """Stages the solution as the project's command does, and runs its driver, with the timer locked."""

    def __init__(self, job: Job, turns: Turns) -> None:
        core, timing = import_module("sol_execbench.core"), import_module("sol_execbench.core.bench.timing")
        folder, own_timer = Path(job.root), timing.time_runnable
        lines = [line for line in (folder / "workload.jsonl").read_text().splitlines() if line.strip()]
        solution = core.Solution.model_validate_json(Path(job.solution).read_text())
        packager = import_module("sol_execbench.driver").ProblemPackager(
            core.Definition.model_validate_json((folder / "definition.json").read_text()),
            [core.Workload.model_validate_json(line) for line in lines[: job.first]],
            solution,
            core.BenchmarkConfig(benchmark_reference=False),
            Path.cwd(),
            keep_output_dir=True,
        )
        if not solution.spec.entry_point.partition("::")[0].endswith(".py"):
            subprocess.run([sys.executable, *packager.compile()[0][1:]], stdout=sys.stderr, check=True)
        self._driver = packager.execute()[-1]
        method = {"methodology": "cuda_events"} if job.cuda_events else {}

        def time_alone(*arguments: Any, **options: Any) -> Any:
            with turns.under(turns.lock.exclusive()):
                return own_timer(*arguments, **options, **method)

        vars(timing)["time_runnable"] = time_alone
        import_module("torch.utils.cpp_extension")  # The driver would import it while it holds the lock.

    def evaluate(self) -> None:
        runpy.run_path(self._driver, run_name="__main__")


class FlashInferBench:
    """Calls the project's builder and evaluator as its runners do, but in this one process."""

    def __init__(self, job: Job, turns: Turns) -> None:
        if job.cuda_events:
            sys.modules["cupti"] = None  # type: ignore[assignment]
        else:
            warnings.filterwarnings("error", ".*Falling back to CUDA events")
        self._job, self._turns, self._project = job, turns, import_module("flashinfer_bench")
        self._traces = self._project.TraceSet.from_path(job.root)
        self._definition = self._traces.definitions[job.definition]
        self._solution = self._project.Solution.model_validate_json(Path(job.solution).read_text())
        config = self._project.BenchmarkConfig.default(
            profile_baseline=False, **(FEW_SAMPLES if job.slow else {})
        )
        self._config = config.resolve_eval_config(self._definition)

    def evaluate(self) -> None:
        definition, config, solution = self._definition, self._config, self._solution
        device = "cuda:0" if import_module("torch").cuda.is_available() else "cpu"
        output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        evaluator = import_module("flashinfer_bench.bench.evaluators").resolve_evaluator(definition)
        builders = import_module("flashinfer_bench.compile").BuilderRegistry.get_instance()
        runnable = builders.build(definition, solution)
        for entry in self._traces.workloads[definition.name][: self._job.first]:
            baseline = evaluator.build_baseline(definition, entry.workload, config, device, self._traces.root)
            case = definition, runnable, baseline.inputs, baseline.outputs
            # This first check compiles the solution, so that the others need not wait for that.
            _, verdict = evaluator.check_correctness(*case, config, None, device)
            if verdict is None:
                with self._turns.under(self._turns.lock.exclusive()):
                    verdict = evaluator.evaluate(*case, baseline.mean_latency_ms, config, None, device)
            trace = entry.model_copy(update={"solution": solution.name, "evaluation": verdict})
            print(trace.model_dump_json(), file=output, flush=True)


def compiler_remark() -> str:
    counters = import_module("torch._dynamo.utils").counters
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return f"Graphs compiled: {graphs}. Graph breaks: {breaks}."


def work() -> None:
    job, output = Job(**json.loads(sys.argv[1])), os.fdopen(os.dup(1), "w")
    turns = Turns(job.card, job.seconds)
    evaluator = (SolExecBench if job.project == SOL else FlashInferBench)(job, turns)
    if job.compiles:
        while_compiling(lambda: turns.under(turns.lock.released()))
    with turns.under(turns.lock.shared()):
        evaluator.evaluate()
        if job.compiles:
            print(json.dumps({"remark": compiler_remark()}), file=output, flush=True)
        sys.stderr.flush()
        os._exit(0)  # The lock lasts until the process ends, so its end disturbs nobody's timing.
