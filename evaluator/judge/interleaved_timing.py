"""Times programs in turn, each on the same fresh inputs, and holds their times to what is possible."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from .. import device
from ..protocol import Fault, Ranking
from ..task import Case, label
from . import calibration, stats
from .session import Bench
from .worker_handle import Sample, WorkerHandle

ATTEMPTS = 3
LATE_SHARE = 1 / 16
SETTLING_LAPS = 12  # On a CPU, a program's heap takes several calls to reach its size.
PRECISE = 0.001  # The standard error, as a share of the mean, at which the leaderboard stops.


@dataclass
class Lane:
    """One program's samples. A lap has one of each case."""

    entrant: WorkerHandle
    cases: Sequence[Case]
    ranking: Ranking
    laps: list[list[Sample]] = field(default_factory=list)
    late_laps: list[list[Sample]] = field(default_factory=list)
    fault: Fault | None = None

    @property
    def times(self) -> list[float]:
        """The score of each lap."""
        return [stats.rank([sample.us for sample in lap], self.ranking) for lap in self.laps]

    def times_of(self, index: int) -> list[float]:
        return [lap[index].us for lap in self.laps]

    @property
    def lags(self) -> list[float]:
        return [sum(sample.lag_us for sample in lap) for lap in self.laps]

    @property
    def lag_us(self) -> float:
        return stats.low(self.lags)


def run(
    bench: Bench,
    entrants: Sequence[WorkerHandle],
    cases: Sequence[Case],
    enough: Callable[[list[float]], bool],
    seconds: float,
) -> list[Lane]:
    """Sample until the first entrant's times are `enough`, or `seconds` are spent, or a third if precise.

    The first entrant's fault is raised, and another's is left in its lane.
    """
    for attempt in range(ATTEMPTS):
        time.sleep(attempt)
        lanes = [Lane(entrant, cases, bench.station.task.ranking) for entrant in entrants]
        with bench.turn.alone():
            _sample(bench, lanes, enough, seconds)
            trouble = _disturbance(bench, lanes)
        if not trouble:
            return lanes
    raise Fault("infra_error", f"the card is {trouble}, and was on {ATTEMPTS} tries; times would be noise")


def _sample(bench: Bench, lanes: list[Lane], enough: Callable[[list[float]], bool], seconds: float) -> None:
    started, chance = time.monotonic(), random.SystemRandom()
    first, on_card = lanes[0], bench.station.card != device.CPU
    for step in itertools.count():
        if on_card and (step in (0, 2, 3) or chance.random() < LATE_SHARE):
            first.late_laps.append([first.entrant.call(bench.trial(case), "late") for case in first.cases])
        audit = on_card or step % 8 == 1  # On a CPU, looking for writes to the input costs five sums.
        by_case = [_heat(bench, lanes, case, audit) for case in first.cases]
        if on_card:
            warming = step == 0  # It allocates the fill.
        else:
            may_wait = not first.laps and step < SETTLING_LAPS and time.monotonic() < started + seconds / 2
            warming = may_wait and any(sample.grew for heat in by_case for sample in heat.values())
        for index, lane in enumerate(lanes):
            if not lane.fault and not warming:
                lane.laps.append([samples[index] for samples in by_case])
        if len(times := first.times) >= 3:
            so_far = stats.estimate(times, bench.station.policy)
            allowed = seconds / 3 if so_far.standard_error < PRECISE * so_far.mean else seconds
            if enough(times) or time.monotonic() > started + allowed:
                break


def _heat(bench: Bench, lanes: list[Lane], case: Case, audit: bool) -> dict[int, Sample]:
    """Each program once on one input, in random order."""
    trial, samples = bench.trial(case), {}
    for index in random.SystemRandom().sample(range(len(lanes)), len(lanes)):
        try:
            if not lanes[index].fault:
                samples[index] = lanes[index].entrant.call(trial, "timed", audit)
        except Fault as fault:
            if index == 0:
                raise
            lanes[index].fault = fault
    return samples


def _disturbance(bench: Bench, lanes: list[Lane]) -> str | None:
    station = bench.station
    if station.card == device.CPU:
        return None
    # Behind another busy process, each sample waits for a slice of the card.
    lag = min(median(lane.lags) for lane in lanes if not lane.fault)
    slow = station.lag_us is not None and lag > 2 * station.lag_us + 500
    health = device.health(station.card, thorough=slow)
    if health.throttled:
        return "throttled"
    return "busy with another process" if health.processes > len(station.entrants) + 1 else None


def unearned(bench: Bench, lane: Lane) -> str | None:
    """Why these times cannot be the kernel's true cost."""
    station = bench.station
    for index, case in enumerate(lane.cases):
        times, where = lane.times_of(index), f"at {label(case)}, " * (len(lane.cases) > 1)
        least = calibration.least_possible_us(station.machine, station.task.traffic(case))
        if min(times) < least:
            return f"{where}{min(times):.1f} µs is under the {least:.1f} µs that the memory needs"
        late = min((lap[index].us for lap in lane.late_laps), default=0)
        if late > 1.25 * median(times) + 25:
            return (
                f"{where}it takes {median(times):.1f} µs, but {late:.1f} µs when its input arrives only as "
                "the timer starts: work is done outside the timed window"
            )
    return None


def hidden_us(bench: Bench, lane: Lane, honest_lag_us: float) -> float:
    """The time in a lap that the judge's clock saw and the worker did not report, if beyond doubt. Else 0."""
    excess, reported = lane.lag_us - honest_lag_us, median(sum(s.us for s in lap) for lap in lane.laps)
    doubt = bench.station.policy.clock_slack_us * len(lane.cases) + 0.2 * honest_lag_us + 0.05 * reported
    return excess if excess > doubt else 0.0
