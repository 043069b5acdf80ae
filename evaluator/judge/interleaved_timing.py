"""Times programs in turn, each on the same fresh inputs, and checks that their times are possible."""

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
from .session import Session
from .worker_handle import Sample, WorkerHandle

ATTEMPTS = 3
LATE_SHARE = 1 / 16
EVIDENCE = 30  # Sweeps that are taken of a program under suspicion, if time allows.
SETTLING_SWEEPS = 12  # On a CPU, a program's heap takes several calls to reach its size.
PRECISE = 0.001  # The standard error, as a share of the mean, at which the leaderboard stops.


@dataclass
class Series:
    """One program's samples. A sweep is one timed call of each case."""

    worker: WorkerHandle
    cases: Sequence[Case]
    ranking: Ranking
    sweeps: list[list[Sample]] = field(default_factory=list)
    late_sweeps: list[list[Sample]] = field(default_factory=list)
    fault: Fault | None = None

    @property
    def times(self) -> list[float]:
        """The score of each sweep."""
        return [stats.rank([sample.us for sample in sweep], self.ranking) for sweep in self.sweeps]

    def only(self, cases: Sequence[Case]) -> "Series":
        places = [self.cases.index(case) for case in cases]
        return Series(self.worker, cases, self.ranking, [[each[at] for at in places] for each in self.sweeps])

    def times_of(self, index: int) -> list[float]:
        return [sweep[index].us for sweep in self.sweeps]

    @property
    def overheads(self) -> list[float]:
        return [sum(sample.overhead_us for sample in sweep) for sweep in self.sweeps]

    @property
    def overhead_us(self) -> float:
        return stats.low(self.overheads)


@dataclass(frozen=True)
class Excess:
    """Time that a program seems to spend outside the timed window. A busy host can cause that too."""

    us: float
    allowed_us: float
    jitter_us: float  # How much the samples behind it vary.

    @property
    def is_suspicious(self) -> bool:
        return self.us > self.allowed_us

    @property
    def may_be_noise(self) -> bool:
        return self.is_suspicious and self.us < self.allowed_us + 2 * self.jitter_us

    @property
    def is_gross(self) -> bool:
        return self.us > 4 * self.allowed_us and not self.may_be_noise


def run(
    session: Session,
    workers: Sequence[WorkerHandle],
    cases: Sequence[Case],
    enough: Callable[[list[float]], bool],
    seconds: float,
) -> list[Series]:
    """Sample until the first worker's times are `enough`, or `seconds` are spent, or a third if precise.

    The first worker's fault is raised, and another's is recorded in its series. Samples that would get the
    first rejected are taken again after a pause, unless the case against it is plain.
    """
    for attempt in range(ATTEMPTS):
        time.sleep(attempt)
        measured = [Series(worker, cases, session.context.task.ranking) for worker in workers]
        with session.lock.exclusive():
            _sample(session, measured, enough, seconds)
            trouble = _disturbance(session, measured)
        suspicions = _suspicions(session, measured)
        if not trouble and suspicions and all(each.may_be_noise for each in suspicions):
            trouble = "the host is too busy to verify this program's time"
        is_settled = not suspicions or any(each.is_gross for each in suspicions) or attempt == ATTEMPTS - 1
        if not trouble and is_settled:
            return measured
    raise Fault("infra_error", f"{trouble}, and was on {ATTEMPTS} tries; times would be noise")


def _sample(
    session: Session, measured: list[Series], enough: Callable[[list[float]], bool], seconds: float
) -> None:
    started, chance = time.monotonic(), random.SystemRandom()
    first, on_gpu = measured[0], session.context.card != device.CPU
    suspected = False
    for step in itertools.count():
        if on_gpu and (step in (0, 2, 3) or suspected or chance.random() < LATE_SHARE):
            first.late_sweeps.append([first.worker.call(session.trial(case), "late") for case in first.cases])
        audit = on_gpu or step % 8 == 1  # On a CPU, looking for writes to the input costs five sums.
        by_case = [_sample_case(session, measured, case, audit) for case in first.cases]
        if on_gpu:
            warming = step == 0  # It allocates the L2 flush.
        else:
            may_wait = (
                not first.sweeps and step < SETTLING_SWEEPS and time.monotonic() < started + seconds / 2
            )
            warming = may_wait and any(sample.grew for samples in by_case for sample in samples.values())
        for index, series in enumerate(measured):
            if not series.fault and not warming:
                series.sweeps.append([samples[index] for samples in by_case])
        if len(times := first.times) >= 3:
            so_far = stats.estimate(times, session.context.policy)
            allowed = seconds / 3 if so_far.standard_error < PRECISE * so_far.mean else seconds
            if enough(times) or time.monotonic() > started + allowed:
                evidence = len(first.late_sweeps if on_gpu else first.sweeps)
                suspected = bool(_suspicions(session, measured))
                if not suspected or evidence >= EVIDENCE or time.monotonic() > started + 2 * seconds:
                    break


def _sample_case(session: Session, measured: list[Series], case: Case, audit: bool) -> dict[int, Sample]:
    """Each program once on one input, in random order."""
    trial, samples = session.trial(case), {}
    for index in random.SystemRandom().sample(range(len(measured)), len(measured)):
        try:
            if not measured[index].fault:
                samples[index] = measured[index].worker.call(trial, "timed", audit)
        except Fault as fault:
            if index == 0:
                raise
            measured[index].fault = fault
    return samples


def _disturbance(session: Session, measured: list[Series]) -> str | None:
    context = session.context
    if context.card == device.CPU:
        return None
    # Behind another busy process, each sample waits for a slice of the GPU.
    overhead = min(median(series.overheads) for series in measured if not series.fault)
    slow = context.overhead_us is not None and overhead > 2 * context.overhead_us + 500
    if slow and len(measured) == 1 and hidden_us(session, measured[0], context.overhead_us or 0):
        # A program that hides time delays its own samples. Screening discards these and times it again
        # beside the baseline, which only another process can delay.
        slow = False
    health = device.health(context.card, thorough=slow)
    if health.throttled:
        return "the GPU is throttled"
    return "the GPU is busy with another process" if health.processes > len(context.workers) + 1 else None


def _suspicions(session: Session, measured: list[Series]) -> list[Excess]:
    """What counts against the first program. The judge's clock needs the baseline's samples beside it."""
    first, baselines = measured[0], session.baselines()
    task = session.context.task
    if first.cases != task.ranked() and first.cases != task.screened():
        return []
    found = _late_excesses(session, first)
    for other in measured[1:2]:
        if other.worker.source in baselines and not other.fault:
            found.append(_clock_excess(session, first, other.overheads))
    return [each for each in found if each.is_suspicious]


def _late_excesses(session: Session, series: Series) -> list[Excess]:
    """For each case, how much longer the fastest late call takes than a usual timed one."""
    if not series.late_sweeps or series.worker.source in session.baselines():
        return []
    excesses = []
    for index in range(len(series.cases)):
        usual, late = median(series.times_of(index)), [sweep[index].us for sweep in series.late_sweeps]
        excesses.append(Excess(min(late) - usual, 0.25 * usual + 25, median(late) - min(late)))
    return excesses


def _clock_excess(session: Session, series: Series, baseline_overheads: list[float]) -> Excess:
    usual, reported = stats.low(baseline_overheads), median(sum(s.us for s in each) for each in series.sweeps)
    allowed = session.context.policy.clock_slack_us * len(series.cases) + 0.2 * usual + 0.05 * reported
    return Excess(series.overhead_us - usual, allowed, median(baseline_overheads) - min(baseline_overheads))


def implausible(session: Session, series: Series) -> str | None:
    """Why these times cannot be the kernel's true cost."""
    context, late = session.context, _late_excesses(session, series)
    for index, case in enumerate(series.cases):
        times, where = series.times_of(index), f"at {label(case)}, " * (len(series.cases) > 1)
        least = calibration.least_possible_us(context.machine, context.task.traffic(case))
        if min(times) < least:
            return f"{where}{min(times):.1f} µs is under the {least:.1f} µs that the memory needs"
        if late and late[index].is_suspicious:
            return (
                f"{where}it takes {median(times):.1f} µs, but {median(times) + late[index].us:.1f} µs "
                "when its input arrives only as the timer starts: work is done outside the timed window"
            )
    return None


def hidden_us(session: Session, series: Series, baseline_overhead_us: float) -> float:
    """The time in a sweep that the judge's clock saw and the worker did not report. 0 if in doubt."""
    excess = _clock_excess(session, series, [baseline_overhead_us])
    return excess.us if excess.is_suspicious else 0.0
