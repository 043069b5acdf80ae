"""The evaluations that are waiting or under way, and how long those before them took."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from statistics import median

from ..evaluator.protocol import Job, Mode, Result
from ..executors import Executor
from ..programs import features
from ..settings import Settings
from ..storage import leads
from ..storage.records import Candidate
from .archive import Archive
from .snapshot import Durations, EvalRequest

MAX_MACHINE_FAULTS = 5  # In a row.
LOOK_AHEAD = 100  # Queued candidates. Seeds come first, and a run has far fewer.
SLOW_TO_BUILD = ("load_inline", "torch.compile")
log = logging.getLogger("evolve")


class Evaluations:
    def __init__(
        self, archive: Archive, executor: Executor, settings: Settings, clock: Callable[[], float]
    ) -> None:
        self.archive, self.executor, self.settings, self.clock = archive, executor, settings, clock
        self.running: dict[Future[Result], tuple[EvalRequest, float]] = {}  # With the time when each began.
        self.last_finished: dict[Mode, float] = {}
        self.fault: str | None = None
        self.abandoned = False
        seeds = (each for each in archive.queue(LOOK_AHEAD) if each.origin == "seed")
        self.slow_builds = frozenset(seed.id for seed in seeds if _builds_slowly(archive.source(seed)))
        self._machine, self._machine_faults, self._start_up = executor.machine, 0, clock()
        self._seconds: dict[Mode, deque[float]] = {
            "screen": deque(maxlen=9),
            "confirm": deque(leads.confirmation_seconds(archive.store, 3), maxlen=3),
            "sanitize": deque(maxlen=3),
        }

    def queue(self) -> tuple[Candidate, ...]:
        """The next candidates to screen: seeds first, and among those the quickest to build."""
        started = {request.candidate.id for request, _ in self.running.values()}
        waiting = (each for each in self.archive.queue(LOOK_AHEAD + len(started)) if each.id not in started)
        return tuple(sorted(waiting, key=lambda each: (each.origin != "seed", each.id in self.slow_builds)))

    def start(self, request: EvalRequest) -> None:
        if request.mode == "confirm" and request.candidate == self.archive.leader():
            log.info(
                f"The GPU or the libraries differ from before, so {request.candidate.id} is timed again."
            )
        self.running[self.executor.submit(job(self.archive, self.settings, request))] = request, self.clock()

    def abandon(self) -> None:
        self.executor.abandon()
        self.running.clear()
        self.abandoned = True

    def take_finished(self) -> Iterator[tuple[EvalRequest, Result]]:
        if self.executor.machine is not self._machine:  # The GPU for confirmations was lost.
            self._machine = self.executor.machine
            self.archive.move_to(self._machine, self.executor.brief)
        for future in [future for future in self.running if future.done()]:
            (request, _), result = self.running.pop(future), future.result()
            if (result.status == "ok" and not request.with_compiled) or request.mode == "sanitize":
                self.last_finished[request.mode] = self.clock()
                self._seconds.get(request.mode, deque()).append(result.seconds)
            self._machine_faults = self._machine_faults + 1 if result.status == "infra_error" else 0
            if self._machine_faults >= MAX_MACHINE_FAULTS:
                self.fault = f"The machine keeps failing: {result.reason}\nTry `evolve doctor`."
            yield request, result

    def durations(self) -> Durations:
        screenings = self._seconds["screen"]
        first_guess = min(max(5.0, 4 * min(screenings, default=0)), 30.0)
        return Durations(
            screening=median(screenings or [1.0]),
            confirmation=max(self._seconds["confirm"], default=first_guess),  # A loser's is cut short.
            sanitizer=max(self._seconds["sanitize"], default=0.0 if self._machine.gpu == "cpu" else 4.0),
            start_up=self._start_up,
        )


def job(archive: Archive, settings: Settings, request: EvalRequest) -> Job:
    """A request as the judge takes it."""
    leader = archive.leader() if request.mode == "screen" and len(archive.brief.timed) > 1 else None
    confirmation = archive.latest(leader, "confirm") if leader else None
    return Job(
        archive.source(request.candidate),
        request.mode,
        rival=archive.source(request.rival) if request.rival else None,
        bar=leads.best_score(archive.store),
        timeout=settings.timeout,
        allow_input_writes=settings.allow_input_writes,
        submission_rules=settings.submission_rules,
        assembly=request.mode == "confirm",
        with_compiled=request.with_compiled and settings.compile is not False,
        leader_us=tuple(case.time_us for case in confirmation.result.cases) if confirmation else (),
        device_times=bool(archive.brief.sources)
        and (request.mode == "confirm" or request.candidate.origin != "tuner"),
    )


def _builds_slowly(source: str) -> bool:
    return any(found.name in SLOW_TO_BUILD for found in features.techniques(source))
