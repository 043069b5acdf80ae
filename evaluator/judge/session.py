"""What one job works with: the GPU, the task, and the programs that it has started."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..device import CPU, Card
from ..protocol import Fault, Job, Machine
from ..sandbox.forkserver import ForkServer
from ..task import Case, Task
from . import busy_cores, stats
from .gpu_lock import GpuLock
from .kept_trials import KeptTrials
from .timeouts import Limits
from .trial import Trial
from .worker_handle import WorkerHandle


@dataclass
class JudgeContext:
    """What all jobs on one GPU share."""

    card: Card
    task: Task
    forks: ForkServer
    machine: Machine
    kept: KeptTrials
    overhead_us: float | None = None  # The baseline's wall-clock time for a sweep, less its reported time.
    screening_overhead_us: float = 0.0  # The same, for a sweep of the cases that a screening times.
    baseline: list[float] = field(default_factory=list)  # Its time for each ranked case.
    slots: int | None = None  # How many programs fit in the GPU's memory.
    workers: set[WorkerHandle] = field(default_factory=set)
    # By source: its time as a share of the baseline's, and the warnings from timing it.
    other_baselines: dict[str, tuple[float | None, list[str]]] = field(default_factory=dict)

    @property
    def policy(self) -> stats.Policy:
        return stats.CPU if self.card == CPU else stats.GPU


@dataclass
class Session:
    """One job, with its hold on the GPU lock."""

    context: JudgeContext
    job: Job
    lock: GpuLock
    on_busy_cores: bool = False
    kept_trial: Callable[[Case], Trial] | None = None

    def trial(self, case: Case) -> Trial:
        return self.kept_trial(case) if self.kept_trial else Trial(self.context.task, case)

    def baselines(self) -> list[str]:
        """The programs to time as the baseline. The fastest counts."""
        baseline = self.context.task.baseline
        return [baseline, baseline + busy_cores.ONE_THREAD] if self.on_busy_cores else [baseline]

    def look_at_cores(self) -> None:
        if self.context.card == CPU and not self.on_busy_cores:
            with self.lock.exclusive():
                self.on_busy_cores = busy_cores.found()

    @contextlib.contextmanager
    def start_worker(
        self, source: str, wrapper: Sequence[str] = (), script: bool = False
    ) -> Iterator[WorkerHandle]:
        context = self.context
        limits = self._limits(source, under_tool=bool(wrapper))
        worker = WorkerHandle(source, context.task, context.card, self.lock, limits)
        context.workers.add(worker)
        try:
            worker.start(context.forks, f"{context.machine.name} {context.machine.versions}", wrapper, script)
            yield worker
        except Fault as fault:
            fault.inductor = worker.inductor
            raise
        finally:
            worker.close()
            context.workers.discard(worker)

    def _limits(self, source: str, under_tool: bool) -> Limits:
        task, machine = self.context.task, self.context.machine
        is_baseline = source in self.baselines()
        given = None if is_baseline else self.job.timeout
        limits = Limits.of(source, task.timeout, given, machine.baseline_us or 0)
        if under_tool:  # A sanitizer or a profiler slows every call.
            return Limits(4 * limits.step)
        return Limits(limits.step) if is_baseline else limits
