"""From a job to a verdict."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from statistics import median

import torch

from . import device, race, reasons, stats, tools
from .bench import Bench, Station
from .entrant import Entrant
from .protocol import CaseTime, Comparison, Fault, Job, Result, Status, UsageError
from .race import Lane
from .sandbox import layers
from .sandbox.forkserver import ForkServer
from .survey import survey
from .task import Case, Task, label
from .turns import Turn

SCREEN_SECONDS = 2.0
ROUND_SECONDS = 10.0
CLOCK_SAMPLES = 30  # Before a program is called a liar. On fewer, a busy host can look like one.
CLEAR_LOSS = 1.02  # Of the time to beat.


class Judge:
    def __init__(self, card: device.Card, task: Task, forks: ForkServer) -> None:
        """Survey the card, and time the baseline by the path that every candidate takes."""
        with contextlib.closing(Turn(card.key)) as turn, turn.alone():
            warnings = _wait_for_quiet(card)
            machine = replace(survey(card, task), missing=layers.missing(forks.layers), warnings=warnings)
            torch.cuda.empty_cache()
            self.station = station = Station(card, task, forks, machine)
            bench, ranked = Bench(station, Job(task.baseline), turn), task.benchmarks()[-1]
            try:
                with bench.enter(task.baseline) as baseline:
                    baseline.call(bench.trial(ranked), "plain")
                    samples = station.policy.compared
                    (lane,) = race.race(
                        bench, [baseline], ranked, lambda t: len(t) >= samples, SCREEN_SECONDS
                    )
            except Fault as fault:
                raise UsageError(
                    f"The baseline does not run here: {reasons.shorten(fault.reason)}\nTry `evolve doctor`."
                ) from None
        station.lag_us = lane.lag_us
        station.machine = replace(machine, baseline_us=stats.estimate(lane.times, station.policy).mean)

    def evaluate(self, job: Job) -> Result:
        """A job that finds the card's memory full is tried again alone: others may have filled it."""
        started = time.monotonic()
        with contextlib.closing(Turn(f"{self.station.card.key}-memory")) as memory:
            with memory.shared():
                result = self._attempt(job)
            if reasons.lacked_card_memory(result):
                with memory.alone():
                    torch.cuda.empty_cache()
                    result = self._attempt(job)
        return replace(result, seconds=time.monotonic() - started, machine=self.station.machine)

    def _attempt(self, job: Job) -> Result:
        station, machine = self.station, self.station.machine
        steps = {"screen": screen, "sanitize": tools.sanitize, "profile": tools.profile}
        try:
            turn = Turn(station.card.key, urgent=job.mode == "confirm")
            with contextlib.closing(turn), turn.shared():
                return steps.get(job.mode, contest)(Bench(station, job, turn))
        except Fault as fault:
            reason = reasons.shorten(fault.reason)
            if fault.status in ("wrong", "crashed", "compile_error"):
                reason += reasons.architecture_hint(job.source, machine.architecture)
            return Result(fault.status, reason, baseline_us=machine.baseline_us)
        except Exception as error:  # noqa: BLE001 - a fault of the judge is the machine's, not the kernel's
            return reasons.judge_failure(error)


def screen(bench: Bench) -> Result:
    station, job = bench.station, bench.job
    policy, ranked, baseline_us = station.policy, station.task.benchmarks()[-1], station.machine.baseline_us
    assert baseline_us and station.lag_us is not None
    bar_us = job.bar * baseline_us if job.bar else math.inf

    def enough(times: list[float]) -> bool:
        if len(times) < policy.fewest:
            return False
        so_far = stats.estimate(times, policy)
        return len(times) >= policy.most or so_far.mean - 3 * so_far.standard_error > CLEAR_LOSS * bar_us

    with bench.enter(job.source) as entrant:
        _check(bench, entrant)
        (lane,) = race.race(bench, [entrant], ranked, enough, SCREEN_SECONDS)
        if race.hidden_us(bench, lane, station.lag_us):  # Or the machine is slower now: ask the baseline.
            with contextlib.ExitStack() as stack:
                lane, honest = _second_look(bench, entrant, _enter_baseline(bench, stack), policy.most)
                _hold_to_clock(bench, lane, honest)
    return _result(bench, [lane], baseline_us)


def contest(bench: Bench) -> Result:
    """Time the program, the baseline and any rival in turn, over rounds that each have new processes."""
    station, job = bench.station, bench.job
    policy, cases = station.policy, station.task.benchmarks()
    samples = math.ceil((policy.confirmed if job.mode == "confirm" else policy.compared) / policy.rounds)
    rounds: list[list[Lane]] = []
    comparison, smaller = None, []
    _run_as_script(bench)
    while len(rounds) < policy.rounds:
        with contextlib.ExitStack() as stack:
            racers = [stack.enter_context(bench.enter(job.source))]
            _check(bench, racers[0], tests=not rounds)
            racers.append(_enter_baseline(bench, stack))
            if job.rival is not None and not (comparison and comparison.verdict == "rival_failed"):
                try:
                    rival = stack.enter_context(bench.enter(job.rival))
                    _check(bench, rival, tests=job.mode == "compare" and not rounds)
                    racers.append(rival)
                except Fault as fault:
                    comparison = _rival_failed(fault)
            lanes = race.race(bench, racers, cases[-1], lambda t: len(t) >= samples, ROUND_SECONDS)
            rounds.append(lanes)
            _hold_to_clock(bench, lanes[0], lanes[1])
            if len(lanes) == 3:
                comparison = _compare(bench, rounds)
                lost = comparison.verdict != "rival_failed" and comparison.gain < policy.margin
                if job.mode == "confirm" and lost:
                    break
            if len(rounds) == policy.rounds:
                with bench.turn.alone():
                    smaller = [_time_case(bench, racers[:2], case) for case in cases[:-1]]
    baseline = stats.estimate([us for lanes in rounds for us in lanes[1].times], policy)
    result = _result(bench, [lanes[0] for lanes in rounds], baseline.mean)
    return replace(result, comparison=comparison, cases=smaller + result.cases)


def _check(bench: Bench, entrant: Entrant, tests: bool = True) -> None:
    task = bench.station.task
    cases, ranked = task.tests() if tests else (), task.benchmarks()[-1]
    for case in cases:
        entrant.call(bench.trial(case), "plain")
    is_warm = any(ranked.items() <= case.items() for case in cases)
    if bench.station.card != device.CPU or not is_warm:
        entrant.call(bench.trial(ranked), "plain", watch=True, assembly=bench.job.assembly)


def _run_as_script(bench: Bench) -> None:
    """The leaderboard may run the file once, to build it. That differs from an import only by this name."""
    job = bench.job
    if job.submission_rules and bench.station.task.brief().leaderboard and "__main__" in job.source:
        try:
            with bench.enter(job.source, script=True):
                pass
        except Fault as fault:
            status: Status = "infra_error" if fault.status == "infra_error" else "rejected"
            raise Fault(
                status, f"the leaderboard runs `python3 submission.py`, which fails: {fault}"
            ) from None


def _enter_baseline(bench: Bench, stack: contextlib.ExitStack) -> Entrant:
    try:
        baseline = stack.enter_context(bench.enter(bench.station.task.baseline))
        _check(bench, baseline, tests=False)
    except Fault as fault:
        raise Fault("infra_error", f"the baseline failed: {fault}") from None
    return baseline


def _second_look(bench: Bench, entrant: Entrant, baseline: Entrant, samples: int) -> list[Lane]:
    ranked = bench.station.task.benchmarks()[-1]
    return race.race(bench, [entrant, baseline], ranked, lambda t: len(t) >= samples, ROUND_SECONDS)


def _hold_to_clock(bench: Bench, lane: Lane, baseline: Lane) -> None:
    few = len(lane.samples) < CLOCK_SAMPLES
    if few and not baseline.fault and race.hidden_us(bench, lane, baseline.lag_us):
        lane, baseline = _second_look(bench, lane.entrant, baseline.entrant, CLOCK_SAMPLES)
    if baseline.fault:
        raise Fault("infra_error", f"the baseline failed: {baseline.fault}")
    if hidden := race.hidden_us(bench, lane, baseline.lag_us):
        reported = median(lane.times)
        raise Fault(
            "rejected", f"it reports {reported:.0f} µs, but the judge's clock saw {hidden:.0f} µs more"
        )


def _compare(bench: Bench, rounds: list[list[Lane]]) -> Comparison:
    if fault := rounds[-1][2].fault:
        return _rival_failed(fault)
    ours, theirs = ([lanes[side].times for lanes in rounds] for side in (0, 2))
    return stats.compare(ours, theirs, bench.station.policy)


def _rival_failed(fault: Fault) -> Comparison:
    if fault.status == "infra_error":
        raise fault
    return Comparison("rival_failed", rival_status=fault.status, rival_reason=reasons.shorten(fault.reason))


def _time_case(bench: Bench, racers: list[Entrant], case: Case) -> CaseTime:
    policy = bench.station.policy
    racers[0].call(bench.trial(case), "plain")
    lanes = race.race(bench, racers, case, lambda times: len(times) >= policy.fewest, SCREEN_SECONDS)
    baseline_us = None if lanes[1].fault else stats.estimate(lanes[1].times, policy).mean
    return _case_time(bench, case, stats.estimate(lanes[0].times, policy).mean, baseline_us)


def _case_time(bench: Bench, case: Case, time_us: float, baseline_us: float | None) -> CaseTime:
    traffic = bench.station.task.traffic(case)
    return CaseTime(label(case), time_us, baseline_us, sum(traffic) if traffic else None)


def _result(bench: Bench, lanes: list[Lane], baseline_us: float) -> Result:
    station, ranked = bench.station, bench.station.task.benchmarks()[-1]
    for lane in lanes:
        if reason := race.unearned(bench, lane, ranked):
            raise Fault("rejected", reason)
    samples = [sample for lane in lanes for sample in lane.samples]
    timing = stats.estimate([sample.us for sample in samples], station.policy)
    host_us, hidden_us = median(sample.host_us for sample in samples), station.machine.hidden_us
    result = Result(
        "ok",
        time_us=timing.mean,
        error_us=timing.error,
        baseline_us=baseline_us,
        host_us=host_us,
        samples=len(samples),
        checks=sum(lane.entrant.checks for lane in lanes),
        cases=[_case_time(bench, ranked, timing.mean, baseline_us)],
        kernels=lanes[0].entrant.kernels,
        assembly=lanes[0].entrant.assembly,
    )
    if hidden_us and host_us > 0.6 * hidden_us:
        effect = "the excess is charged" if host_us > hidden_us else "a slower server would charge it"
        result.warnings.append(
            f"host time is {host_us:.0f} µs and the L2 fill hides {hidden_us:.0f}: {effect}"
        )
    written = next(filter(None, (lane.entrant.wrote_input for lane in lanes)), None)
    if written and not bench.job.allow_input_writes:
        reason = f"writes into its input (at {written}); --allow-input-writes lets it rank"
        return replace(result, status="rejected", reason=reason)
    return result


def _wait_for_quiet(card: device.Card) -> list[str]:
    """Before this judge has put any load on the card, whatever NVML sees is someone else's."""
    for _ in range(6):
        if card == device.CPU or (load := device.health(card, thorough=True).utilization) < 20:
            return []
        time.sleep(0.5)
    return [f"another process keeps the card {load}% busy, so times will be noisy"]
