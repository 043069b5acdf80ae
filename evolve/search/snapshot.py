"""The state of a search at one moment. `scheduler` and `stopping` decide from this and nothing else."""

import math
from dataclasses import dataclass, field

from ..evaluator.protocol import Mode
from ..storage.records import Candidate


@dataclass(frozen=True)
class EvalRequest:
    candidate: Candidate
    mode: Mode
    rival: Candidate | None = None  # The leader that a confirmation is timed against.
    with_compiled: bool = False  # A screening of the leader, made only to time the other baselines.


@dataclass(frozen=True)
class Durations:
    """The seconds that each step is expected to take. From one task to another they differ a hundredfold."""

    screening: float = 1.0
    confirmation: float = 5.0
    sanitizer: float = 0.0
    start_up: float = 0.0  # Of a judge.


@dataclass(frozen=True)
class Lead:
    """Which kernel leads, and the evaluations that are due to settle it."""

    leader: Candidate | None = None
    time_us: float | None = None  # The leader's time, if it was measured on the present GPU.
    any_passed: bool = False  # Some candidate has passed its screening.
    ever_confirmed: bool = False  # The run has had a leader, though that may have failed since.
    misses: int = 0  # Challengers in a row that were correct but no faster.
    confirmation: EvalRequest | None = None
    sanitizer: EvalRequest | None = None
    profile: EvalRequest | None = None
    other_baselines: EvalRequest | None = None
    new_structure: bool = False  # No setting of the leader's knobs has been through the sanitizer.


@dataclass(frozen=True)
class Supply:
    """How the proposers stand."""

    made: int = 0
    made_at_gain: int = 0  # How many had been made when the leader last changed.
    allowed: float = math.inf  # By --iterations.
    limit_reached: str | None = None  # Why no more may be proposed.
    pending: bool = False  # A proposal is on its way, such as a model's reply.
    exhausted: bool = False  # No proposer has anything left to try.
    uses_model: bool = False


@dataclass(frozen=True)
class Snapshot:
    """Times are in seconds from the start of the command."""

    elapsed: float
    budget: float = math.inf
    target_us: float | None = None
    has_limit: bool = True  # The user has said when to stop. Otherwise `budget` is the default.
    capacity: int = 1  # How many evaluations may run at once.
    running: dict[EvalRequest, float] = field(default_factory=dict)  # With the time at which each began.
    queue: tuple[Candidate, ...] = ()  # The first of those that wait, with the next in front.
    slow_builds: frozenset[str] = frozenset()  # The ids of seeds that take a minute or more to compile.
    lead: Lead = Lead()
    supply: Supply = Supply()
    durations: Durations = Durations()
    last_finished: dict[Mode, float] = field(default_factory=dict)
    fault: str | None = None  # Something outside the run has failed, such as the model's endpoint.
    machine_is_broken: bool = False
    abandoned: bool = False  # Screenings were cancelled to end in time.

    @property
    def seconds_left(self) -> float:
        return self.budget - self.elapsed

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.capacity

    @property
    def seeds_pending(self) -> bool:
        screenings = (each for each in self.running if each.mode == "screen" and not each.with_compiled)
        pending = (*self.queue, *(each.candidate for each in screenings))
        return any(candidate.origin == "seed" for candidate in pending)

    def is_running(self, mode: Mode) -> bool:
        return any(request.mode == mode for request in self.running)
