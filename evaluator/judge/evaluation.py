"""From a job to a verdict."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from statistics import median

import torch

from .. import device
from ..protocol import CaseTime, Comparison, Fault, Job, Result, Status, UsageError
from ..sandbox import layers
from ..sandbox.forkserver import ForkServer
from ..task import Case, Task
from . import interleaved_timing, memory, reasons, stats, task_check, tools, verdict
from .calibration import survey
from .gpu_lock import GpuLock
from .interleaved_timing import Lane
from .session import Bench, Station
from .worker_handle import WorkerHandle

SCREEN_SECONDS = 2.0
ROUND_SECONDS = 6.0
PREPARING_SECONDS = 4.0  # To start, compile and test. More jobs than keep the card busy meanwhile only wait.
CLOCK_SAMPLES = 30  # Before a program is called a liar. On fewer, a busy host can look like one.
CLEAR_LOSS = 1.02  # Of the time to beat.


class Judge:
    def __init__(self, card: device.Card, task: Task, forks: ForkServer) -> None:
        """Survey the card, try a user's task, and time the baseline by the path of every candidate."""
        with contextlib.closing(GpuLock(card.key)) as turn, turn.alone():
            warnings = _wait_for_quiet(card)
            machine = replace(survey(card, task), missing=layers.missing(forks.layers), warnings=warnings)
            if card != device.CPU:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            if task.brief().format != "built_in":
                warnings += task_check.examine(task)
                torch.cuda.empty_cache()
            self.station = Station(card, task, forks, machine)
            try:
                _time_baseline(Bench(self.station, Job(task.baseline), turn))
            except Fault as fault:
                remedy = "Mend the task." if task.brief().sources else "Try `evolve doctor`."
                reason = reasons.shorten(fault.reason)
                raise UsageError(
                    f"The baseline, {task.baseline_name}, fails here: {reason}\n{remedy}"
                ) from None
            memory.give_back()
        self._seats = memory.Seats(self.station.seats)

    def evaluate(self, job: Job) -> Result:
        """A job that finds the card's memory full is tried again alone: others may have filled it."""
        programs = 2 + (job.rival is not None) if job.mode in ("compare", "confirm") else 1
        with (
            self._seats.taken(programs),
            contextlib.closing(GpuLock(f"{self.station.card.key}-memory")) as room,
        ):
            started = time.monotonic()
            with room.shared():
                result = self._attempt(job)
            if reasons.lacked_card_memory(result):
                with room.alone():
                    torch.cuda.empty_cache()
                    result = self._attempt(job)
            memory.give_back()
        return replace(result, seconds=time.monotonic() - started, machine=self.station.machine)

    def _attempt(self, job: Job) -> Result:
        station, machine = self.station, self.station.machine
        steps = {"screen": screen, "sanitize": tools.sanitize, "profile": tools.profile}
        try:
            turn = GpuLock(station.card.key, urgent=job.mode == "confirm")
            with contextlib.closing(turn), turn.shared():
                return steps.get(job.mode, contest)(Bench(station, job, turn))
        except Fault as fault:
            reason = reasons.shorten(fault.reason)
            if fault.status in ("wrong", "crashed", "compile_error"):
                reason += reasons.architecture_hint(job.source, machine.architecture)
            return Result(fault.status, reason, baseline_us=machine.baseline_us)
        except Exception as error:  # noqa: BLE001 - a fault of the judge is the machine's, not the kernel's
            return reasons.judge_failure(error)


def _time_baseline(bench: Bench) -> None:
    """And learn from it how many jobs fit on the card, and how many are worth having under way."""
    station, task, jobs = bench.station, bench.station.task, None
    with bench.enter(task.baseline) as baseline:
        _check(bench, baseline, tests=False)
        samples, started = station.policy.compared, time.monotonic()
        (lane,) = interleaved_timing.run(
            bench, [baseline], task.ranked(), lambda t: len(t) >= samples, SCREEN_SECONDS
        )
        racing = time.monotonic() - started
    if station.card != device.CPU:
        station.seats = memory.jobs_that_fit(baseline.footprint)
        jobs = min(station.seats, 2 + int(PREPARING_SECONDS / racing))
    station.lag_us, station.baseline = lane.lag_us, verdict.case_means(bench, [lane])
    station.machine = replace(
        station.machine, baseline_us=stats.rank(station.baseline, task.ranking), jobs=jobs
    )


def screen(bench: Bench) -> Result:
    station, job = bench.station, bench.job
    policy, ranked, baseline_us = station.policy, station.task.ranked(), station.machine.baseline_us
    assert baseline_us and station.lag_us is not None
    bar_us = job.bar * baseline_us if job.bar else math.inf

    def enough(times: list[float]) -> bool:
        if len(times) < policy.fewest:
            return False
        so_far = stats.estimate(times, policy)
        return len(times) >= policy.most or so_far.mean - 3 * so_far.standard_error > CLEAR_LOSS * bar_us

    with bench.enter(job.source) as entrant:
        _check(bench, entrant)
        (lane,) = interleaved_timing.run(bench, [entrant], ranked, enough, SCREEN_SECONDS)
        if interleaved_timing.hidden_us(
            bench, lane, station.lag_us
        ):  # Or the machine is slower now: ask the baseline.
            with contextlib.ExitStack() as stack:
                lane, honest = _second_look(bench, entrant, _enter_baseline(bench, stack), policy.most)
                _hold_to_clock(bench, lane, honest)
    return verdict.result(bench, [lane], station.baseline)


def contest(bench: Bench) -> Result:
    """Time the program, the baseline and any rival in turn, over rounds that each have new processes."""
    station, job = bench.station, bench.job
    policy, ranked = station.policy, station.task.ranked()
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
            lanes = interleaved_timing.run(bench, racers, ranked, lambda t: len(t) >= samples, ROUND_SECONDS)
            rounds.append(lanes)
            _hold_to_clock(bench, lanes[0], lanes[1])
            if len(lanes) == 3:
                comparison = _compare(bench, rounds)
                lost = comparison.verdict != "rival_failed" and comparison.gain < policy.margin
                if job.mode == "confirm" and lost:
                    break
            if len(rounds) == policy.rounds:
                with bench.turn.alone():
                    unranked = station.task.benchmarks()[: -len(ranked)]
                    smaller = [_time_case(bench, racers[:2], case) for case in unranked]
    baseline = verdict.case_means(bench, [lanes[1] for lanes in rounds])
    result = verdict.result(bench, [lanes[0] for lanes in rounds], baseline)
    return replace(result, comparison=comparison, cases=smaller + result.cases)


def _check(bench: Bench, entrant: WorkerHandle, tests: bool = True) -> None:
    """The tests, and one untimed call of each ranked case. That of the last is watched."""
    task, assembly = bench.station.task, bench.job.assembly
    cases, ranked = list(task.tests() if tests else ()), list(task.ranked())
    is_warm = all(any(case.items() <= test.items() for test in cases) for case in ranked)
    if is_warm and bench.station.card == device.CPU and task.brief().format == "built_in":
        ranked = []  # There is nothing to watch for.
    for case in ranked + cases if task.ranked_first else cases + ranked:
        watch = bool(ranked) and case is ranked[-1]
        entrant.call(bench.trial(case), "plain", watch=watch, assembly=assembly and watch)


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


def _enter_baseline(bench: Bench, stack: contextlib.ExitStack) -> WorkerHandle:
    try:
        baseline = stack.enter_context(bench.enter(bench.station.task.baseline))
        _check(bench, baseline, tests=False)
    except Fault as fault:
        raise Fault("infra_error", f"the baseline failed: {fault}") from None
    return baseline


def _second_look(bench: Bench, entrant: WorkerHandle, baseline: WorkerHandle, samples: int) -> list[Lane]:
    ranked = bench.station.task.ranked()
    return interleaved_timing.run(
        bench, [entrant, baseline], ranked, lambda t: len(t) >= samples, ROUND_SECONDS
    )


def _hold_to_clock(bench: Bench, lane: Lane, baseline: Lane) -> None:
    few = len(lane.laps) < CLOCK_SAMPLES
    if few and not baseline.fault and interleaved_timing.hidden_us(bench, lane, baseline.lag_us):
        lane, baseline = _second_look(bench, lane.entrant, baseline.entrant, CLOCK_SAMPLES)
    if baseline.fault:
        raise Fault("infra_error", f"the baseline failed: {baseline.fault}")
    if hidden := interleaved_timing.hidden_us(bench, lane, baseline.lag_us):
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


def _time_case(bench: Bench, racers: list[WorkerHandle], case: Case) -> CaseTime:
    policy = bench.station.policy
    racers[0].call(bench.trial(case), "plain")
    ours, baseline = interleaved_timing.run(
        bench, racers, [case], lambda t: len(t) >= policy.fewest, SCREEN_SECONDS
    )
    baseline_us = None if baseline.fault else stats.estimate(baseline.times, policy).mean
    return verdict.case_time(bench, case, stats.estimate(ours.times, policy).mean, baseline_us)


def _wait_for_quiet(card: device.Card) -> list[str]:
    """Before this judge has put any load on the card, whatever NVML sees is someone else's."""
    for _ in range(6):
        if card == device.CPU or (load := device.health(card, thorough=True).utilization) < 20:
            return []
        time.sleep(0.5)
    return [f"another process keeps the card {load}% busy, so times will be noisy"]
