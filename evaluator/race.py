"""Times programs in turn, each on the same fresh inputs, and holds their times to what is possible."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from . import device, stats, survey
from .bench import Bench
from .entrant import Entrant, Sample
from .protocol import Fault
from .task import Case

ATTEMPTS = 3
LATE_SHARE = 1 / 16


@dataclass
class Lane:
    entrant: Entrant
    samples: list[Sample] = field(default_factory=list)
    late_us: list[float] = field(default_factory=list)
    fault: Fault | None = None

    @property
    def times(self) -> list[float]:
        return [sample.us for sample in self.samples]

    @property
    def lag_us(self) -> float:
        return stats.low([sample.lag_us for sample in self.samples])


def race(
    bench: Bench,
    entrants: Sequence[Entrant],
    case: Case,
    enough: Callable[[list[float]], bool],
    seconds: float,
) -> list[Lane]:
    """Sample until the first entrant's times are `enough`, or `seconds` are spent.

    The first entrant's fault is raised, and another's is left in its lane.
    """
    for attempt in range(ATTEMPTS):
        time.sleep(attempt)
        with bench.turn.alone():
            lanes = _sample(bench, entrants, case, enough, time.monotonic() + seconds)
            trouble = _disturbance(bench, lanes)
        if not trouble:
            return lanes
    raise Fault("infra_error", f"the card is {trouble}, and was on {ATTEMPTS} tries; times would be noise")


def _sample(
    bench: Bench,
    entrants: Sequence[Entrant],
    case: Case,
    enough: Callable[[list[float]], bool],
    deadline: float,
) -> list[Lane]:
    lanes, chance = [Lane(entrant) for entrant in entrants], random.SystemRandom()
    first, on_card = lanes[0], bench.station.card != device.CPU
    for step in itertools.count():
        trial = bench.trial(case)
        if on_card and (step in (0, 2, 3) or chance.random() < LATE_SHARE):
            first.late_us.append(first.entrant.call(trial, "late").us)
            trial = bench.trial(case)
        audit = on_card or step % 8 == 1  # On a CPU, looking for writes to the input costs five sums.
        for lane in chance.sample(lanes, len(lanes)):
            if lane.fault:
                continue
            try:
                sample = lane.entrant.call(trial, "timed", audit)
            except Fault as fault:
                if lane is first:
                    raise
                lane.fault = fault
                continue
            if step or not on_card:  # The first on a card allocates the fill.
                lane.samples.append(sample)
        if len(first.samples) >= 3 and (enough(first.times) or time.monotonic() > deadline):
            break
    return lanes


def _disturbance(bench: Bench, lanes: list[Lane]) -> str | None:
    station = bench.station
    if station.card == device.CPU:
        return None
    # Behind another busy process, each sample waits for a slice of the card.
    lag = min(median(sample.lag_us for sample in lane.samples) for lane in lanes if not lane.fault)
    slow = station.lag_us is not None and lag > 2 * station.lag_us + 500
    health = device.health(station.card, thorough=slow)
    if health.throttled:
        return "throttled"
    return "busy with another process" if health.processes > len(station.entrants) + 1 else None


def unearned(bench: Bench, lane: Lane, case: Case) -> str | None:
    """Why these times cannot be the kernel's true cost."""
    station = bench.station
    typical = median(lane.times)
    least = survey.least_possible_us(station.machine, station.task.traffic(case))
    if min(lane.times) < least:
        return f"{min(lane.times):.1f} µs is under the {least:.1f} µs that the memory needs"
    if lane.late_us and min(lane.late_us) > 1.25 * typical + 25:
        return (
            f"it takes {typical:.1f} µs, but {min(lane.late_us):.1f} µs when its input arrives only as the "
            "timer starts: work is done outside the timed window"
        )
    return None


def hidden_us(bench: Bench, lane: Lane, honest_lag_us: float) -> float:
    """The time that the judge's clock saw and the worker did not report, if it is beyond doubt. Else 0."""
    excess = lane.lag_us - honest_lag_us
    doubt = bench.station.policy.clock_slack_us + 0.2 * honest_lag_us + 0.05 * median(lane.times)
    return excess if excess > doubt else 0.0
