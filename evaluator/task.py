"""A task as the judge uses it: its cases, inputs, reference and check."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from . import rounding
from .closeness import difference, is_inexact, largest_gap, tensors
from .protocol import Brief, Ranking, Timing

Case = dict[str, Any]

# This follows the source of a baseline.
ALLOW_TF32 = (
    "\nimport torch\n\ntorch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True\n"
)

# The modules that a leaderboard submission may import.
TASK_MODULE = "from typing import Any\n\ninput_t = output_t = Any\nTestSpec = dict\n"
UTILS_MODULE = "from contextlib import nullcontext as DeterministicContext\n"
REFERENCE_MODULE = """\
import torch
from evolve.evaluator.tasks import load

_task = load({name!r}, torch.device({device!r}))
ref_kernel = _task.reference


def generate_input(seed, **case):
    return _task.generate(case, seed)
"""


@dataclass(frozen=True)
class Form:
    """Which of a case's input tensors a kernel may write to. They are numbered in order."""

    outputs: frozenset[int] = frozenset()  # Buffers for the result.
    updated: frozenset[int] = frozenset()  # Read, and written in place.
    answer_bytes: int | None = None  # The output's size, if the task's `mismatch` runs the reference itself.
    compared: frozenset[int] = frozenset()  # Those that a kernel must leave as the reference leaves them.


class Task(ABC):
    name: str
    description: str
    leaderboard: str | None = None
    baseline: str  # The source of the program that speedups are measured against.
    baseline_name: str
    compiled: str | None = None  # The source of the baseline under `torch.compile`, which is timed beside it.
    baseline_tf32: str | None = None  # The source of the baseline with TF32 allowed. Only a GPU times it.
    compiled_is_baseline = False  # Whether `compiled` becomes the baseline in the cases where it is faster.
    shows_memory = False  # Whether a comparison also measures peak memory.
    outputs: ClassVar[tuple[int, ...]] = ()  # Which tensors of the input are buffers for the result.
    trusted = True  # Whether the task's code is evolve's own. A user's task is checked before it is used.
    tolerance = 0.0  # Both relative and absolute, for the default `mismatch`.
    timeout = 30.0
    ranking: Ranking = "last"
    timing: Timing = "fill"
    tight_loop = False  # Whether its own harness times call after call, with no check between them.
    seed_bits = 63
    ranked_first = False  # Whether the ranked cases run before the tests.
    entry = "submission"  # The module, of `files` or the program itself, that has `custom_kernel`.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.file_names: dict[str, str] = {}  # As in `Problem`.

    def prepare(self) -> list[str]:
        """Called once, before the cases are asked for. Returns warnings about what cannot be checked."""
        return []

    @abstractmethod
    def tests(self) -> Sequence[Case]:
        """Checked in this order, in one process, and not timed."""

    @abstractmethod
    def benchmarks(self) -> Sequence[Case]:
        """`ranking` says which of them make the score."""

    def ranked(self) -> Sequence[Case]:
        return self.benchmarks()[-1:] if self.ranking == "last" else self.benchmarks()

    def screened(self) -> Sequence[Case]:
        """The ranked cases that a screening times. If they are only some, its score is an estimate."""
        return self.ranked()

    def sanitizer_cases(self) -> Sequence[Case]:
        return self.tests() or self.benchmarks()

    def saved_for_backward(self, data: Any) -> list[torch.Tensor]:
        """The inputs that a second pass has to read again. The floor counts them twice."""
        return []

    def weakness_cases(self) -> list[Case]:
        """The check is called weak if a kernel that does nothing passes at all of these cases."""
        return [self.ranked()[-1]]

    @abstractmethod
    def generate(self, case: Case, seed: int) -> Any: ...

    @abstractmethod
    def reference(self, data: Any) -> Any: ...

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        """What is wrong with the values of `output`, whose types and shapes are right."""
        return difference(output, expected, self.tolerance, self.tolerance)

    def write_mismatch(self, case: Case, data: Any, index: int, got: Any, wanted: Any) -> str | None:
        """What is wrong with a tensor of `data` after the call. It is held to the size of the change."""
        if not (problem := difference(got, wanted)) or not is_inexact(wanted):
            return problem
        before = tensors(data)[index]
        change = largest_gap(wanted, before.double().nan_to_num(0, 0, 0))  # An output buffer starts as NaN.
        rtol, atol = 2 * torch.finfo(wanted.dtype).eps, self.write_tolerance(case) * change
        if not difference(got, wanted, rtol, atol):
            return None
        exact = rounding.in_float64(lambda: (self.reference(data), before)[1])
        return difference(got, wanted, rtol, max(atol, rounding.allowances(wanted, exact).get("", 0)))

    def take_faster_baseline(self, eager: Sequence[float], compiled: Sequence[float]) -> None:
        """Set `baseline`, given the time of each ranked case. Called if `compiled_is_baseline`."""
        raise NotImplementedError

    def write_tolerance(self, case: Case) -> float:
        """As a share of the largest change. A task's own check says nothing of writes, so this is wide."""
        return 0.02

    def form(self, case: Case) -> Form:
        return Form(frozenset(self.outputs))

    def traffic(self, case: Case) -> tuple[int, int] | None:
        """The fewest bytes that a kernel must read and write, if the task is memory-bound."""
        return None

    def files(self) -> dict[str, str]:
        """The modules that are placed beside a candidate, for it to import."""
        reference = REFERENCE_MODULE.format(name=self.name, device=self.device.type)
        return {"task.py": TASK_MODULE, "utils.py": UTILS_MODULE, "reference.py": reference}

    def brief(self) -> Brief:
        leaderboard = self.leaderboard if self.device.type == "cuda" else None
        return Brief(
            self.name, self.description, label(self.benchmarks()[-1]), self.baseline_name, leaderboard
        )


def returning(expression: str) -> str:
    """A program that is one PyTorch expression of `data`."""
    return f"import torch\n\n\ndef custom_kernel(data):\n    return {expression}\n"


def label(case: Case) -> str:
    return ", ".join(f"{key}={value}" for key, value in case.items())
