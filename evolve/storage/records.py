"""The rows of a run's archive. Each class has the columns of its table in `schema.sql`."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from ..evaluator.protocol import Mode, Result, Status
from ..programs.knobs import Value
from . import stored

Origin = str  # "seed", "agent", or the name of a proposer, such as "tuner" or "llm".
Operator = Literal["edit", "rewrite", "crossover", "port", "repair"]
NEW_IDEAS = ("rewrite", "crossover", "port")  # The operators whose child begins an idea.
FAILURES = (
    "wrong",
    "rejected",
    "compile_error",
    "crashed",
    "timeout",
)  # The kernel's fault, not the machine's.


@dataclass(frozen=True)
class Candidate:
    TABLE: ClassVar = "candidates"

    number: int
    id: str
    parent: str | None
    origin: Origin
    note: str  # A seed's file name, the knobs that the tuner turned, or a model's idea.
    idea: int  # The number of the candidate that began its idea, which edits, repairs and tuning carry on.
    ticket: str | None
    repairs: int  # How many more times a failure of this one may be sent back.
    created: float
    digest: str | None = None  # None where a reply gave no program.
    fingerprint: str | None = None
    structure: str | None = None
    knobs_json: str = "{}"
    status: Status = "queued"
    reason: str | None = None
    time_us: float | None = None  # From its latest timing.
    error_us: float | None = None
    score: float | None = None  # Its time over the baseline's. Only a candidate that is ok has one.
    finished: float | None = None

    @cached_property
    def knobs(self) -> dict[str, Value]:
        return dict(json.loads(self.knobs_json))

    @property
    def caption(self) -> str:
        return f"{self.origin}: {self.note}" if self.note else self.origin


@dataclass(frozen=True)
class Evaluation:
    TABLE: ClassVar = "evaluations"

    number: int
    candidate: str
    mode: Mode
    rival: str | None
    machine: int
    status: Status
    promoted: bool
    result_json: str
    finished: float

    @cached_property
    def result(self) -> Result:
        return stored.Result.load(json.loads(self.result_json), Result)


@dataclass(frozen=True)
class Ticket:
    TABLE: ClassVar = "tickets"

    number: int
    id: str
    operator: Operator
    parent: str
    parent_score: float | None  # When the prompt was made.
    others: str  # The ids of the other programs in the prompt, between spaces.
    idea: int  # Its parent's, or for a repair that of the failure.
    repairs: int  # What the child will have.
    created: float
    prompt: str
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    reply: str | None = None


@dataclass(frozen=True)
class Structure:
    TABLE: ClassVar = "structures"

    id: str
    best: str  # Its fastest candidate, which alone stands for it in the population.
    score: float
    cell: str  # The best one's features, between spaces, in the order of `features.AXES`.
    tried: int  # Settings of its knobs, with those in the queue.
    untried: int
    stale: int  # Settings tried since the best one.
