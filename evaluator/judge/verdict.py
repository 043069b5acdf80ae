"""From a job's samples to a result."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ..protocol import CaseTime, Fault, Result
from ..task import Case, label
from . import busy_cores, interleaved_timing, stats
from .interleaved_timing import Series
from .session import Session

LAUNCH_BOUND = 0.5  # A call whose CPU time is this share of its time can leave the GPU waiting.


def case_means(session: Session, rounds: Sequence[Series]) -> list[float]:
    """One program's time for each case, over all its rounds."""
    return [
        stats.estimate(
            [us for series in rounds for us in series.times_of(index)], session.context.policy
        ).mean
        for index in range(len(rounds[0].cases))
    ]


def score(session: Session, rounds: Sequence[Series]) -> float:
    return stats.rank(case_means(session, rounds), session.context.task.ranking)


def case_time(session: Session, case: Case, time_us: float, baseline_us: float | None) -> CaseTime:
    traffic = session.context.task.traffic(case)
    return CaseTime(label(case), time_us, baseline_us, sum(traffic) if traffic else None)


def result(session: Session, rounds: list[Series], baseline: list[float]) -> Result:
    """`baseline` has its time for each ranked case."""
    context, worker, ranking = session.context, rounds[0].worker, session.context.task.ranking
    for series in rounds:
        if reason := interleaved_timing.implausible(session, series):
            raise Fault("rejected", reason)
    means, scores = case_means(session, rounds), [us for series in rounds for us in series.times]
    host_us = cpu_time_us(rounds)
    timed = Result(
        "ok",
        time_us=stats.rank(means, ranking),
        error_us=stats.interval([series.times for series in rounds], context.policy),
        baseline_us=stats.rank(baseline, ranking),
        host_us=host_us,
        samples=len(scores),
        checks=sum(series.worker.checks for series in rounds),
        cases=[case_time(session, *each) for each in zip(rounds[0].cases, means, baseline, strict=True)],
        kernels=worker.kernels,
        warnings=_host_warnings(session, host_us, min(means)),
        assembly=worker.assembly,
        inductor=worker.inductor,
    )
    written = next(filter(None, (series.worker.wrote_input for series in rounds)), None)
    if written and not session.job.allow_input_writes:
        reason = f"writes into its input (at {written}); --allow-input-writes lets it rank"
        return replace(timed, status="rejected", reason=reason)
    return timed


def against_baseline(session: Session, rounds: list[Series], baselines: list[list[Series]]) -> Result:
    """`baselines` has the rounds of each form of the baseline, fastest first, timed in turn with `rounds`."""
    timed = result(session, rounds, case_means(session, baselines[0]))
    ours, *theirs = ([series.times for series in side] for side in (rounds, *baselines))
    speed = stats.speed(ours, theirs, session.context.policy) if timed.status == "ok" else None
    warnings = timed.warnings + [busy_cores.WARNING] * session.on_busy_cores
    if speed == "faster" and session.context.task.tight_loop:  # No leaderboard defines its score.
        host_us = [cpu_time_us(baselines[0], index) for index in range(len(timed.cases))]
        warnings += launch_bound(timed.cases, host_us, session.context.machine.hidden_us)
    return replace(timed, verdict=speed, warnings=warnings)


def launch_bound(
    cases: Sequence[CaseTime], baseline_host_us: list[float], hidden_us: float | None
) -> list[str]:
    """A gain that comes from cheaper launches shrinks in a program whose CPU runs ahead of its GPU."""
    bound = [
        case.case
        for case, host_us in zip(cases, baseline_host_us, strict=True)
        if hidden_us and host_us > max(hidden_us, LAUNCH_BOUND * (case.baseline_us or 0))
    ]
    where = f"at {'; '.join(bound)}, " * (len(cases) > 1)
    warning = (
        f"{where}the baseline's launches take CPU time for most of its call, so the gain may be smaller "
        "where the GPU is kept busy, as in a large training step or a CUDA graph"
    )
    return [warning] if bound else []


def cpu_time_us(rounds: Sequence[Series], case: int | None = None) -> float:
    """The median CPU time of a call, at one case or over all."""
    sweeps = (sweep if case is None else [sweep[case]] for series in rounds for sweep in series.sweeps)
    return median(sample.host_us for sweep in sweeps for sample in sweep)


def _host_warnings(session: Session, host_us: float, time_us: float) -> list[str]:
    hidden_us = session.context.machine.hidden_us
    if session.context.task.timing != "fill" or not hidden_us or host_us < max(0.6 * hidden_us, time_us / 20):
        return []
    launch = f"launching takes {host_us:.0f} µs of CPU time"
    if host_us > hidden_us:
        return [f"{launch}, and the part above {hidden_us:.0f} µs adds to the score"]
    return [f"{launch}. Above {hidden_us:.0f} µs it would add to the score, as it may on a slower server"]
