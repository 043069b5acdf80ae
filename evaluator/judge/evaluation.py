"""From a job to a verdict."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import torch

from .. import device, off_gpu
from ..ipc import heap
from ..protocol import CaseTime, Comparison, Fault, Job, Result, Status, UsageError
from ..sandbox import layers
from ..sandbox.forkserver import ForkServer
from ..task import Case, Task
from . import (
    busy_cores,
    floor,
    interleaved_timing,
    memory,
    other_baselines,
    reasons,
    stats,
    task_check,
    tools,
    verdict,
)
from .calibration import calibrate
from .gpu_lock import GpuLock
from .interleaved_timing import Series
from .kept_trials import KeptTrials
from .session import JudgeContext, Session
from .worker_handle import WorkerHandle

SCREEN_SECONDS = 2.0
ROUND_SECONDS = 6.0
PREPARING_SECONDS = 4.0  # What a job takes to start, compile and test, while others are timed.
CLOCK_SAMPLES = 30  # Needed to reject a reported time. On fewer, a busy CPU can look like a false report.
CLEAR_LOSS = 1.005  # A screening stops early once the program is surely this many times the time to beat.
ROUT = 1.25  # It needs only three samples, if each is this many times the time to beat.


class Judge:
    def __init__(self, card: device.Card, task: Task, forks: ForkServer) -> None:
        """Calibrate, check a user's task, and time the baseline as a candidate would be timed."""
        with contextlib.closing(GpuLock(card.key)) as lock, lock.exclusive():
            load = _foreign_load(card)
            warnings = [f"another process keeps the GPU {load}% busy, so times will be noisy"] if load else []
            machine = replace(calibrate(card, task), missing=layers.missing(forks.layers), warnings=warnings)
            if card != device.CPU:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            if not task.trusted:
                with off_gpu.released_by(contextlib.nullcontext if card == device.CPU else lock.released):
                    warnings += task_check.examine(task)
                torch.cuda.empty_cache()
            machine = floor.estimate(task, machine)
            self.context = JudgeContext(card, task, forks, machine, KeptTrials(task))
            if task.compiled and task.compiled_is_baseline:
                warnings += other_baselines.take_faster(self.context, lock)
            try:
                _time_baseline(Session(self.context, Job(task.baseline), lock))
            except Fault as fault:
                remedy = "Fix the task." if task.brief().sources else "Try `evolve doctor`."
                reason = reasons.shorten(fault.reason)
                raise UsageError(
                    f"The baseline, {task.baseline_name}, fails here: {reason}\n{remedy}"
                ) from None
            heap.release_gpu_cache()
        self._slots = memory.MemorySlots(self.context.slots)

    def evaluate(self, job: Job) -> Result:
        """A job that finds the GPU's memory full is tried again alone: others may have filled it."""
        programs = 2 + (job.rival is not None) if job.mode in ("compare", "confirm") else 1
        programs = max(programs, 2 * job.with_compiled)
        with (
            self._slots.taken(programs),
            contextlib.closing(GpuLock(f"{self.context.card.key}-memory")) as memory_lock,
        ):
            started = time.monotonic()
            with memory_lock.shared():
                result = self._attempt(job)
            if reasons.ran_out_of_gpu_memory(result):
                with memory_lock.exclusive():
                    self.context.kept.give_up()
                    torch.cuda.empty_cache()
                    result = self._attempt(job)
            heap.release_gpu_cache()
        return replace(result, seconds=time.monotonic() - started, machine=self.context.machine)

    def _attempt(self, job: Job) -> Result:
        context, machine = self.context, self.context.machine
        steps = {"screen": screen, "sanitize": tools.sanitize, "profile": tools.profile}
        try:
            lock = GpuLock(context.card.key, urgent=job.mode == "confirm")
            with contextlib.closing(lock), lock.shared():
                try:
                    result = steps.get(job.mode, compare)(session := Session(context, job, lock))
                    if job.with_compiled and result.status == "ok" and result.baseline_us:
                        return other_baselines.add_to(result, session)
                    return result
                except Fault as fault:
                    if fault.status == "timeout":
                        _blame_busy_gpu(context.card, lock, fault)
                    raise
        except Fault as fault:
            reason = reasons.shorten(fault.reason)
            if fault.status in ("wrong", "crashed", "compile_error"):
                reason += reasons.architecture_hint(job.source, machine.architecture)
            return Result(fault.status, reason, baseline_us=machine.baseline_us, inductor=fault.inductor)
        except Exception as error:  # noqa: BLE001 - a fault of the judge is the machine's, not the kernel's
            return reasons.judge_failure(error)


def _blame_busy_gpu(card: device.Card, lock: GpuLock, timeout: Fault) -> None:
    """With the worker dead and the lock held, any load on the GPU is another program's, and may be why."""
    if card != device.CPU and not device.is_idle(card):
        with lock.exclusive():
            if load := _foreign_load(card):
                raise Fault("infra_error", f"another process keeps the GPU {load}% busy: {timeout.reason}")


def _time_baseline(session: Session) -> None:
    """Time the baseline, and learn how many jobs fit on the GPU, and how many are worth running at once."""
    context, task, jobs = session.context, session.context.task, None
    session.look_at_cores()
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(session.start_worker(source)) for source in session.baselines()]
        for worker in workers:
            _check(session, worker, tests=False)
        samples, started = context.policy.compared, time.monotonic()
        measured = interleaved_timing.run(
            session, workers, task.ranked(), lambda t: len(t) >= samples, SCREEN_SECONDS
        )
        timing_seconds = time.monotonic() - started
    if context.card != device.CPU:
        context.slots = memory.jobs_that_fit(workers[0].footprint)
        jobs = min(context.slots, 2 + int(PREPARING_SECONDS / timing_seconds))
    fastest = min(
        (each for each in measured if not each.fault), key=lambda one: verdict.score(session, [one])
    )
    context.overhead_us, context.baseline = measured[0].overhead_us, verdict.case_means(session, [fastest])
    context.screening_overhead_us = measured[0].only(task.screened()).overhead_us
    context.machine = replace(
        context.machine, baseline_us=stats.rank(context.baseline, task.ranking), jobs=jobs
    )


def screen(session: Session) -> Result:
    context, job = session.context, session.job
    policy, cases, baseline_us = context.policy, context.task.screened(), context.machine.baseline_us
    assert baseline_us
    ranked, ranking = list(context.task.ranked()), context.task.ranking
    places = [ranked.index(case) for case in cases]
    # The score is compared with the leader's, so the cases left out are taken to go as the leader's did.
    known = job.leader_us if len(job.leader_us) == len(ranked) else context.baseline
    scale = stats.rank(known, ranking) / stats.rank([known[at] for at in places], ranking)
    bar_us = job.bar * baseline_us / scale if job.bar else math.inf

    def enough(times: list[float]) -> bool:
        if len(times) < policy.fewest:
            return min(times) > ROUT * bar_us
        so_far = stats.estimate(times, policy)
        return len(times) >= policy.most or so_far.mean - 3 * so_far.standard_error > CLEAR_LOSS * bar_us

    session.kept_trial = context.kept.supply(job.source)
    with session.start_worker(job.source) as worker:
        _check(session, worker, timed=cases)
        (series,) = interleaved_timing.run(session, [worker], cases, enough, SCREEN_SECONDS)
        # Unreported time may only mean that the machine is slower now, which the baseline will show.
        if interleaved_timing.hidden_us(session, series, context.screening_overhead_us):
            with contextlib.ExitStack() as stack:
                beside = _start_baseline(session, stack, context.task.baseline)
                series, baseline = _time_with_baseline(session, series, beside, policy.most)
                _check_against_wall_clock(session, series, baseline)
        device_times = _device_times(session, worker, cases[-1])
    result = verdict.result(session, [series], [context.baseline[at] for at in places])
    assert result.time_us and result.error_us is not None
    scaled = replace(result, time_us=scale * result.time_us, error_us=scale * result.error_us)
    return replace(scaled, baseline_us=baseline_us, device_times=device_times)


def compare(session: Session) -> Result:
    """Time the program, the baseline and any rival in turn, over rounds that each have new processes."""
    context, job = session.context, session.job
    policy, ranked = context.policy, context.task.ranked()
    samples = math.ceil((policy.confirmed if job.mode == "confirm" else policy.compared) / policy.rounds)
    rounds: list[list[Series]] = []  # In each: the program, the baseline's forms, and any rival.
    comparison, smaller, device_times = None, [], []
    peaks: tuple[int | None, int | None] = None, None
    _run_as_script(session)
    session.look_at_cores()
    sources = session.baselines()
    is_last = False
    while not is_last:
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(session.start_worker(job.source))]
            _check(session, workers[0], tests=not rounds)
            workers += [_start_baseline(session, stack, source) for source in sources]
            if job.rival is not None and not (comparison and comparison.verdict == "rival_failed"):
                try:
                    rival = stack.enter_context(session.start_worker(job.rival))
                    _check(session, rival, tests=job.mode == "compare" and not rounds)
                    workers.append(rival)
                except Fault as fault:
                    comparison = _rival_failed(fault)
            measured = interleaved_timing.run(
                session, workers, ranked, lambda t: len(t) >= samples, ROUND_SECONDS
            )
            rounds.append(measured)
            _check_against_wall_clock(session, measured[0], measured[1])
            if len(measured) > 1 + len(sources):
                comparison = _against_rival(session, rounds)
                lost = comparison.verdict != "rival_failed" and comparison.gain < policy.margin
                if job.mode == "confirm" and lost and not comparison.wins_tie:
                    break
            if is_last := len(rounds) >= policy.rounds and not _may_be_luck(session, rounds, comparison):
                with session.lock.exclusive():
                    session.look_at_cores()
                    fastest = _fastest_first(session, rounds, len(sources))[0][-1].worker
                    unranked = context.task.benchmarks()[: -len(ranked)]
                    smaller = [_time_case(session, [workers[0], fastest], case) for case in unranked]
                    for worker in (workers[0], fastest) if context.task.shows_memory else ():
                        worker.call(session.trial(ranked[-1]), "plain", memory=True)
                    peaks = workers[0].peak_bytes, fastest.peak_bytes
                device_times = _device_times(session, workers[0], ranked[-1])
    baselines = _fastest_first(session, rounds, len(sources))
    result = verdict.against_baseline(session, [measured[0] for measured in rounds], baselines)
    result = replace(result, peak_bytes=peaks[0], baseline_peak_bytes=peaks[1], device_times=device_times)
    return replace(result, comparison=comparison, cases=smaller + result.cases)


def _fastest_first(session: Session, rounds: list[list[Series]], count: int) -> list[list[Series]]:
    """The rounds of each of the baseline's forms."""
    forms = [[measured[1 + index] for measured in rounds] for index in range(count)]
    if fault := next((series.fault for form in forms for series in form if series.fault), None):
        raise Fault("infra_error", f"the baseline failed: {fault}")
    return sorted(forms, key=lambda form: verdict.score(session, form))


def _check(session: Session, worker: WorkerHandle, tests: bool = True, timed: Sequence[Case] = ()) -> None:
    """Run the tests, and one untimed call of each case to be timed. The last one's launches are recorded."""
    task, assembly = session.context.task, session.job.assembly
    cases, ranked = list(task.tests() if tests else ()), list(timed or task.ranked())
    is_warm = all(any(case.items() <= test.items() for test in cases) for case in ranked)
    if is_warm and session.context.card == device.CPU and task.trusted:
        ranked = []  # The tests have covered them, and a CPU has no launches to record.
    order = ranked + cases if task.ranked_first else cases + ranked
    for passed, case in enumerate(order):
        watch = bool(ranked) and case is ranked[-1]
        try:
            worker.call(session.trial(case), "plain", watch=watch, assembly=assembly and watch)
        except Fault as fault:
            if fault.status == "wrong" and passed:
                raise Fault("wrong", fault.reason + reasons.passed_before(order[:passed])) from None
            raise


def _device_times(session: Session, worker: WorkerHandle, case: Case) -> list[tuple[str, float]]:
    """The worker's last call. A profiler that fails here is no fault of the program's."""
    if session.job.device_times and session.context.card != device.CPU:
        try:
            worker.call(session.trial(case), "plain", device_times=True)
        except Fault as fault:
            if fault.status == "wrong":
                raise
    return worker.device_times


def _run_as_script(session: Session) -> None:
    """The leaderboard may run the file once, to build it. That differs from an import only by this name."""
    job = session.job
    if job.submission_rules and session.context.task.brief().leaderboard and "__main__" in job.source:
        try:
            with session.start_worker(job.source, script=True):
                pass
        except Fault as fault:
            status: Status = "infra_error" if fault.status == "infra_error" else "rejected"
            raise Fault(
                status, f"the leaderboard runs `python3 submission.py`, which fails: {fault}"
            ) from None


def _start_baseline(session: Session, stack: contextlib.ExitStack, source: str) -> WorkerHandle:
    try:
        baseline = stack.enter_context(session.start_worker(source))
        _check(session, baseline, tests=False)
    except Fault as fault:
        raise Fault("infra_error", f"the baseline failed: {fault}") from None
    return baseline


def _time_with_baseline(
    session: Session, series: Series, baseline: WorkerHandle, samples: int
) -> list[Series]:
    """Time the program of `series` again, on the same cases."""
    return interleaved_timing.run(
        session, [series.worker, baseline], series.cases, lambda t: len(t) >= samples, ROUND_SECONDS
    )


def _check_against_wall_clock(session: Session, series: Series, baseline: Series) -> None:
    few = len(series.sweeps) < CLOCK_SAMPLES
    if few and not baseline.fault and interleaved_timing.hidden_us(session, series, baseline.overhead_us):
        series, baseline = _time_with_baseline(session, series, baseline.worker, CLOCK_SAMPLES)
    if baseline.fault:
        raise Fault("infra_error", f"the baseline failed: {baseline.fault}")
    if hidden := interleaved_timing.hidden_us(session, series, baseline.overhead_us):
        reported = median(series.times)
        raise Fault(
            "rejected", f"it reports {reported:.0f} µs, but the judge's clock saw {hidden:.0f} µs more"
        )


def _against_rival(session: Session, rounds: list[list[Series]]) -> Comparison:
    if fault := rounds[-1][-1].fault:
        return _rival_failed(fault)
    policy, sides = session.context.policy, [[measured[side] for measured in rounds] for side in (0, -1)]
    ours, theirs = ([series.times for series in side] for side in sides)
    found = stats.compare(ours, theirs, policy)
    if found.verdict != "too_close" or found.gain < -policy.margin or session.context.card == device.CPU:
        return found
    host_us, rival_host_us = map(verdict.cpu_time_us, sides)
    return replace(found, wins_tie=stats.launches_cheaper(host_us, rival_host_us, found.rival_us or 0))


def _may_be_luck(session: Session, rounds: list[list[Series]], comparison: Comparison | None) -> bool:
    """On busy cores, one process of a program can be several times as fast as the next."""
    if not (session.on_busy_cores and comparison and comparison.verdict == "faster"):
        return False
    ours, theirs = ([measured[side].times for measured in rounds] for side in (0, -1))
    return len(rounds) < busy_cores.MOST_ROUNDS and not stats.rounds_agree(
        ours, theirs, session.context.policy
    )


def _rival_failed(fault: Fault) -> Comparison:
    if fault.status == "infra_error":
        raise fault
    return Comparison("rival_failed", rival_status=fault.status, rival_reason=reasons.shorten(fault.reason))


def _time_case(session: Session, workers: list[WorkerHandle], case: Case) -> CaseTime:
    policy = session.context.policy
    workers[0].call(session.trial(case), "plain")
    ours, baseline = interleaved_timing.run(
        session, workers, [case], lambda t: len(t) >= policy.fewest, SCREEN_SECONDS
    )
    baseline_us = None if baseline.fault else stats.estimate(baseline.times, policy).mean
    return verdict.case_time(session, case, stats.estimate(ours.times, policy).mean, baseline_us)


def _foreign_load(card: device.Card) -> int:
    """The GPU's utilization in percent, or 0 if it soon falls. Call it with the GPU lock held exclusively."""
    for _ in range(6):
        if card == device.CPU or (load := device.health(card, thorough=True).utilization) < 20:
            return 0
        time.sleep(0.5)
    return load
