"""From the samples of a race to a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from ..protocol import CaseTime, Fault, Result
from ..task import Case, label
from . import interleaved_timing, stats
from .interleaved_timing import Lane
from .session import Bench


def case_means(bench: Bench, rounds: Sequence[Lane]) -> list[float]:
    """One program's time for each case, over all its rounds."""
    return [
        stats.estimate([us for lane in rounds for us in lane.times_of(index)], bench.station.policy).mean
        for index in range(len(rounds[0].cases))
    ]


def case_time(bench: Bench, case: Case, time_us: float, baseline_us: float | None) -> CaseTime:
    traffic = bench.station.task.traffic(case)
    return CaseTime(label(case), time_us, baseline_us, sum(traffic) if traffic else None)


def result(bench: Bench, rounds: list[Lane], baseline: list[float]) -> Result:
    """`baseline` has its time for each ranked case."""
    station, entrant, ranking = bench.station, rounds[0].entrant, bench.station.task.ranking
    for lane in rounds:
        if reason := interleaved_timing.unearned(bench, lane):
            raise Fault("rejected", reason)
    means, scores = case_means(bench, rounds), [us for lane in rounds for us in lane.times]
    host_us = median(sample.host_us for lane in rounds for lap in lane.laps for sample in lap)
    timed = Result(
        "ok",
        time_us=stats.rank(means, ranking),
        error_us=stats.estimate(scores, station.policy).error,
        baseline_us=stats.rank(baseline, ranking),
        host_us=host_us,
        samples=len(scores),
        checks=sum(lane.entrant.checks for lane in rounds),
        cases=[case_time(bench, *each) for each in zip(rounds[0].cases, means, baseline, strict=True)],
        kernels=entrant.kernels,
        warnings=_host_warnings(bench, host_us, min(means)),
        assembly=entrant.assembly,
        inductor=entrant.inductor,
    )
    written = next(filter(None, (lane.entrant.wrote_input for lane in rounds)), None)
    if written and not bench.job.allow_input_writes:
        reason = f"writes into its input (at {written}); --allow-input-writes lets it rank"
        return replace(timed, status="rejected", reason=reason)
    return timed


def _host_warnings(bench: Bench, host_us: float, time_us: float) -> list[str]:
    hidden_us = bench.station.machine.hidden_us
    if bench.station.task.timing != "fill" or not hidden_us or host_us < max(0.6 * hidden_us, time_us / 20):
        return []
    effect = "the excess is charged" if host_us > hidden_us else "a slower server would charge it"
    return [f"host time is {host_us:.0f} µs and the L2 fill hides {hidden_us:.0f}: {effect}"]
