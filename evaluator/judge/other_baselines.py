"""Times the baselines that a sceptic would ask about: `torch.compile`, and the task's own with TF32."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from ..device import CPU
from ..protocol import COMPILED_NAME, TF32_NAME, Fault, Job, Result
from ..task import Case, Task
from . import interleaved_timing, reasons, stats, verdict
from .gpu_lock import GpuLock
from .session import JudgeContext, Session
from .trial import Trial

SECONDS = 4.0


def add_to(result: Result, session: Session) -> Result:
    """Each is timed once for a judge, and kept as a share of the baseline's time."""
    assert result.baseline_us
    context, task = session.context, session.context.task
    with_tf32 = None if context.card == CPU else task.baseline_tf32
    times: list[float | None] = []
    warnings = list(result.warnings)
    for name, source in ((COMPILED_NAME, task.compiled), (TF32_NAME, with_tf32)):
        share = None
        if source:
            if source not in context.other_baselines:
                context.other_baselines[source] = _measure(
                    _LenientSession(context, Job(source), session.lock), name
                )
            share, notes = context.other_baselines[source]
            warnings += notes
        times.append(share and share * result.baseline_us)
    return replace(result, compiled_us=times[0], tf32_us=times[1], warnings=warnings)


def take_faster(context: JudgeContext, lock: GpuLock) -> list[str]:
    """Make `torch.compile` the baseline in each case where it is faster. Returns any warning."""
    task = context.task
    assert task.compiled
    session, share = _LenientSession(context, Job(task.compiled), lock), None
    times, warnings = _case_times(session, COMPILED_NAME)
    if times:
        compiled, eager = times
        if not session.refusals:
            task.take_faster_baseline(eager, compiled)
        fastest = eager if session.refusals else list(map(min, eager, compiled))
        share = stats.rank(compiled, task.ranking) / stats.rank(fastest, task.ranking)
    context.other_baselines[task.compiled] = share, []
    return warnings


class _LenientTrial(Trial):
    """Notes what is wrong with an output, and lets it pass."""

    def __init__(self, task: Task, case: Case, refusals: list[str]) -> None:
        super().__init__(task, case)
        self._refusals = refusals

    def mismatch(self, output: Any) -> None:
        if not self._refusals and (problem := super().mismatch(output)):
            self._refusals.append(problem)

    def write_mismatch(self, written: Any) -> None:
        if not self._refusals and (problem := super().write_mismatch(written)):
            self._refusals.append(problem)


@dataclass
class _LenientSession(Session):
    refusals: list[str] = field(default_factory=list)

    def trial(self, case: Case) -> Trial:
        return _LenientTrial(self.context.task, case, self.refusals)


def _measure(session: _LenientSession, name: str) -> tuple[float | None, list[str]]:
    """The job's time as a share of the baseline's, and any warning."""
    times, warnings = _case_times(session, name)
    ours, baseline = (stats.rank(each, session.context.task.ranking) for each in times) if times else (0, 0)
    return ours / baseline if times else None, warnings


def _case_times(
    session: _LenientSession, name: str
) -> tuple[tuple[list[float], list[float]] | None, list[str]]:
    """The job's time in each ranked case and the baseline's, and any warning."""
    task, samples = session.context.task, session.context.policy.compared
    session.look_at_cores()
    try:
        with contextlib.ExitStack() as stack:
            workers = []
            for source in (session.job.source, *session.baselines()):
                workers.append(stack.enter_context(session.start_worker(source)))
                for case in task.ranked():
                    workers[-1].call(session.trial(case), "plain")
            measured = interleaved_timing.run(
                session, workers, task.ranked(), lambda times: len(times) >= samples, SECONDS
            )
        if failure := next((series.fault for series in measured if series.fault), None):
            raise failure
    except Fault as fault:
        return None, [f"{name} could not be timed: {reasons.shorten(fault.reason)}"]
    fastest = min(measured[1:], key=lambda each: verdict.score(session, [each]))
    times = verdict.case_means(session, measured[:1]), verdict.case_means(session, [fastest])
    refused = f"{name} is timed, but the task's check refuses its output"
    return times, [f"{refused}: {reasons.shorten(why)}" for why in session.refusals]
