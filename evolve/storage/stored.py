"""The JSON documents in a run's folder. Each class is the stored form of the dataclass with the same name.

To store a new field, add a line here, with the default for older runs. Unknown fields are ignored.
To rename a field, keep its name on disk: `new: int = msgspec.field(default=0, name="old")`.
"""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class Document(msgspec.Struct):
    @classmethod
    def dump(cls, value: object) -> Any:
        """From the dataclass to plain data for `json.dumps`."""
        return msgspec.to_builtins(msgspec.convert(value, cls, strict=False, from_attributes=True))

    @classmethod
    def load(cls, data: object, kind: type[T]) -> T:
        return msgspec.convert(msgspec.convert(data, cls, strict=False), kind, from_attributes=True)


class CaseTime(Document):
    case: str = ""
    time_us: float = 0.0
    baseline_us: float | None = None
    bytes_moved: int | None = None


class Kernel(Document):
    name: str = ""
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    threads: int = 0
    occupancy: float = 0.0


class Comparison(Document):
    verdict: str = "too_close"
    rival_us: float | None = None
    gain: float = 0.0
    error: float = 0.0
    rival_status: str = "ok"
    rival_reason: str | None = None
    wins_tie: bool = False


class Result(Document):
    """Without `machine` and `assembly`, which have tables of their own."""

    status: str = "infra_error"
    reason: str | None = None
    time_us: float | None = None
    error_us: float | None = None
    baseline_us: float | None = None
    host_us: float | None = None
    samples: int = 0
    checks: int = 0
    cases: list[CaseTime] = []
    kernels: list[Kernel] = []
    comparison: Comparison | None = None
    warnings: list[str] = []
    counters: dict[str, str] = {}
    seconds: float = 0.0
    inductor: str | None = None
    verdict: str | None = None
    compiled_us: float | None = None
    tf32_us: float | None = None
    peak_bytes: int | None = None
    baseline_peak_bytes: int | None = None
    device_times: list[tuple[str, float]] = []


class Machine(Document):
    gpu: str = ""
    name: str = ""
    uuid: str = ""
    versions: dict[str, str] = {}
    architecture: str | None = None
    processors: int | None = None
    l2_bytes: int | None = None
    peak_bytes_per_us: float | None = None
    read_bytes_per_us: float | None = None
    launch_us: float | None = None
    hidden_us: float | None = None
    floor_us: float | None = None
    bound: str | None = None
    baseline_us: float | None = None
    jobs: int | None = None
    missing: list[str] = []
    warnings: list[str] = []


class Brief(Document):
    name: str = ""
    description: str = ""
    ranked: str = ""
    baseline_name: str = ""
    leaderboard: str | None = None
    format: str = "built_in"
    timing: str = "fill"
    sources: dict[str, str] = {}
    timed: list[str] = []
    tested: list[str] = []
    gpus: list[str] = []
    entry_point: str | None = None
    facts: dict[str, Any] = {}


class Problem(Document):
    name: str = ""
    format: str = "built_in"
    files: dict[str, str] = {}
    spec: dict[str, Any] = {}
    deadline: str | None = None
    file_names: dict[str, str] = {}


class Reply(Document):
    text: str = ""
    model: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    cut_short: bool = False


class OtherBaselines(Document):
    """Times as shares of the baseline's. This has no dataclass."""

    compiled: float | None = None
    tf32: float | None = None
    warnings: list[str] = []


class Lesson(Document):
    run: str = ""
    task: str = ""
    baseline_name: str = ""
    failures: list[tuple[str, str, str]] = []
    source: str | None = None
    speedup: float | None = None
    ideas: tuple[str, ...] = ()
    is_same_task: bool = False


class Spending(Document, array_like=True):
    """Stored as an array, so a new field goes last."""

    replies: int = 0
    tokens: int = 0
    cost: float | None = None
