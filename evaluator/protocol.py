"""What the search and the judge say to each other. Plain data, so that all of it crosses as JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal[
    "ok", "wrong", "rejected", "compile_error", "crashed", "timeout", "infra_error", "duplicate", "queued"
]
Speed = Literal["faster", "slower", "too_close"]
Verdict = Literal[Speed, "rival_failed"]
Mode = Literal[
    "screen",  # Check, then take just enough samples to tell whether it could be the fastest.
    "compare",  # Check, then time it interleaved with the baseline and any rival.
    "confirm",  # As `compare`, on more seeds, but stopped early once the rival cannot be beaten.
    "sanitize",  # Run under compute-sanitizer.
    "profile",  # Read ncu's counters.
]
Format = str  # One of `formats.NAMES`.
Ranking = Literal["last", "mean", "geom"]  # How the times of a task's benchmarks become one score.
Timing = Literal[
    "fill",  # CUDA events around the call, after an L2 flush that hides some of the launch's CPU time.
    "bare",  # CUDA events around the call, on an idle GPU. There is no flush, so all CPU time counts.
    "graph",  # As `fill`, but all CPU time is hidden, as in a CUDA graph.
    "wall",  # As `bare`, but by the CPU's clock, including the wait for the GPU.
]
Json = dict[str, Any]
COMPILED_NAME, TF32_NAME = "torch.compile", "the baseline with TF32"  # A warning about one starts with it.


class UsageError(Exception):
    """Bad input, or a problem with the machine. The message gives the cause and the remedy."""


class Fault(Exception):
    """Ends one evaluation, with the given status."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status: Status = status
        self.reason = reason
        self.inductor: str | None = None  # What `torch.compile` had generated for the program by then.


class TaskFault(Fault):
    """The task's own code has failed, which is no fault of a candidate's."""

    def __init__(self, case: str, cause: str, places: list[str] | None = None) -> None:
        self.cause, self.places = cause, places or []
        where = "".join(f"\n  in {place}" for place in self.places)
        super().__init__("infra_error", f"the task is at fault, at {case}: {cause}{where}")


@dataclass(frozen=True)
class Problem:
    """A task as plain data, to store and to send. A judge that has it needs none of the user's files."""

    name: str
    format: Format = "built_in"
    files: dict[str, str] = field(default_factory=dict)
    spec: Json = field(default_factory=dict)
    # When its leaderboard closes, in ISO 8601 with a time zone. Extending it makes no new problem.
    deadline: str | None = field(default=None, compare=False)
    # What the user calls each of `files`, where that differs. Renaming one makes no new problem.
    file_names: dict[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self.spec.pop("batched", None)  # Older runs stored this key, and must still equal their task.


@dataclass(frozen=True)
class Job:
    source: str
    mode: Mode = "screen"
    rival: str | None = None
    bar: float | None = None  # The time to beat, as a share of the baseline's.
    timeout: float | None = None
    allow_input_writes: bool = False
    submission_rules: bool = True
    assembly: bool = False  # Send back PTX and cubins.
    with_compiled: bool = False  # If it passes, also time `torch.compile`, and the baseline with TF32.
    leader_us: tuple[float, ...] = ()  # The leader's time in each ranked case, which scales a screening.
    device_times: bool = False  # Also run it once under torch's profiler.


@dataclass(frozen=True)
class CaseTime:
    case: str
    time_us: float
    baseline_us: float | None
    bytes_moved: int | None


@dataclass(frozen=True)
class Kernel:
    """One launch of the ranked case."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    threads: int
    occupancy: float  # The most warps that fit on an SM, as a share of its limit.


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    rival_us: float | None = None
    gain: float = 0.0  # The share of the rival's time that is saved.
    error: float = 0.0  # Half the width of the gain's interval.
    rival_status: Status = "ok"
    rival_reason: str | None = None
    wins_tie: bool = False  # It is too close to call, and this program's launch is clearly the cheaper one.


@dataclass(frozen=True)
class Result:
    """The verdict on one job. `infra_error` is the machine's fault; any other failure is the kernel's."""

    status: Status
    reason: str | None = None
    time_us: float | None = None
    error_us: float | None = None  # Half the width of the 95% interval.
    baseline_us: float | None = None  # On the GPU that gave `time_us`.
    host_us: float | None = None  # The CPU time of a launch.
    samples: int = 0
    checks: int = 0  # Calls whose output was checked, timed or not.
    cases: list[CaseTime] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    comparison: Comparison | None = None
    warnings: list[str] = field(default_factory=list)
    counters: dict[str, str] = field(default_factory=dict)
    assembly: list[dict[str, str]] = field(default_factory=list)  # {"ptx": text, "cubin": base64}
    seconds: float = 0.0
    inductor: str | None = None  # The code that `torch.compile` generated, abridged.
    machine: Machine | None = None  # The one that gave the verdict.
    verdict: Speed | None = None  # Against the baseline, if the two were timed in turn.
    compiled_us: float | None = None  # The time of `torch.compile`, to set beside `baseline_us`.
    tf32_us: float | None = None  # The baseline's time if it may use TF32.
    peak_bytes: int | None = None  # Held in tensors by one call of the last case, beyond its inputs.
    baseline_peak_bytes: int | None = None
    # Every GPU kernel of one call of the largest timed case, libraries' too: name and µs, largest first.
    device_times: list[tuple[str, float]] = field(default_factory=list)

    @property
    def score(self) -> float | None:
        """The time as a share of the baseline's. Unlike a time, it can be compared between GPUs."""
        return self.time_us / self.baseline_us if self.time_us and self.baseline_us else None

    @property
    def speedup(self) -> float | None:
        return 1 / self.score if self.score else None

    @classmethod
    def from_json(cls, fields: Json) -> Result:
        nested: Json = {
            "cases": [CaseTime(**case) for case in fields["cases"]],
            "kernels": [Kernel(**kernel) for kernel in fields["kernels"]],
            "device_times": [(name, time_us) for name, time_us in fields.get("device_times", ())],
            "comparison": fields["comparison"] and Comparison(**fields["comparison"]),
            "machine": Machine(**fields["machine"]) if fields.get("machine") else None,
        }
        return cls(**fields | nested)


@dataclass(frozen=True)
class Brief:
    """A task in words, for prompts and exports."""

    name: str
    description: str
    ranked: str
    baseline_name: str
    leaderboard: str | None  # None where the leaderboard's rules do not apply.
    format: Format = "built_in"
    timing: Timing = "fill"
    sources: dict[str, str] = field(default_factory=dict)  # The files that define a user's task.
    timed: list[str] = field(default_factory=list)  # Its ranked cases.
    tested: list[str] = field(default_factory=list)  # Its cases that are checked and not timed.
    gpus: list[str] = field(default_factory=list)  # The leaderboard's GPUs, as a problem set lists them.
    entry_point: str | None = None  # The function that a candidate defines, if the task itself names it.
    facts: Json = field(default_factory=dict)  # What the judge learned by running the task, for an export.

    def __post_init__(self) -> None:
        # A user's task has a leaderboard only if it is listed for some GPU. Older runs stored one regardless.
        if self.sources and not self.gpus:
            object.__setattr__(self, "leaderboard", None)


@dataclass(frozen=True)
class Machine:
    """The GPU that a judge times on, and the calibration that the judge measured when it started."""

    gpu: str  # The short name: "h100", or "cpu".
    name: str
    uuid: str
    versions: dict[str, str]
    architecture: str | None = None
    processors: int | None = None  # SMs, or CPU cores.
    l2_bytes: int | None = None
    peak_bytes_per_us: float | None = None  # By the memory's clock and bus width.
    read_bytes_per_us: float | None = None  # Measured.
    launch_us: float | None = None  # An empty kernel.
    hidden_us: float | None = None  # The CPU time of a launch that the L2 flush hides.
    floor_us: float | None = None
    bound: str | None = None  # What sets the floor of the last ranked case: memory, arithmetic or launches.
    baseline_us: float | None = None
    jobs: int | None = None  # Screenings that fit on the GPU at once, and are enough to keep it busy.
    missing: list[str] = field(default_factory=list)  # Protections that the sandbox lacks here.
    warnings: list[str] = field(default_factory=list)
