"""A user's function or Module as a task. Its weights are inputs too, and change from call to call."""

import contextlib
import functools
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ... import rounding
from ...closeness import is_inexact, tensors
from ...protocol import Brief, Json, Problem
from ...sandbox import builds
from ...task import Case, Form, Task, label
from . import check, describing, examining, programs, sizes
from .inputs import Inputs
from .runner import Runner, in_a_row

# A result that rests on few roundings, such as a norm of two rows, can be exact by luck on one draw.
MORE_DRAWS = 8
FEW_ELEMENTS, DRAW_SECONDS = 1000, 1.0  # A larger result gets as many of them as fit in this time.
MOST_GROWTH = 16  # A mix of the examples' sizes may be this many times as large as the largest example.
QUOTED_VALUES = re.compile(r"the first, at (\[[\d, ]*\]), is (\S+) and should be \S+")
ADAPTER = (
    "from evolve.evaluator.formats.function.runner import candidate\n\ncustom_kernel = candidate({spec!r})\n"
)
FOR_THE_WORKER = ("name", "original", "embedded", "skeleton", "tree", "constants")


class Function(Task):
    trusted = False
    entry = "_adapter"
    timeout = 120.0
    ranking = "geom"
    ranked_first = True
    tight_loop = True
    seed_bits = 62
    compiled_is_baseline = True

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self._problem, self._spec, self.name = problem, problem.spec, problem.name
        self._dims: dict[str, Json] = dict(problem.spec["dims"])
        self.baseline, self.baseline_name = programs.eager(self._spec), "eager PyTorch"
        self.compiled = programs.compiled(self._spec) if self._spec["compile"] else None
        self.shows_memory = bool(self._spec["backward"])
        self._errors: dict[str, dict[str, check.Error]] = defaultdict(dict)  # By case, and by place.
        self._variants: list[Case] = []
        self._facts: Json = {}

    def prepare(self) -> list[str]:
        """Run the original a few times, to learn how it can be judged."""
        examining.check_memory(self._spec, self._runner, self.device.type == "cpu")
        self._facts = examining.behaviour(self._runner, self._inputs, self._spec["timed"][0])
        self._facts |= examining.memory_of_outputs(self._runner, self._inputs, self._spec["timed"][-1])
        warnings = self._check_range()
        middle, self._variants = self._spec["timed"][len(self._spec["timed"]) // 2], []
        for variant in self._inputs.variants(self._facts["has_integer_output"]):
            if self._is_usable(middle | variant):
                self._variants.append(middle | variant)
            else:
                warnings.append(
                    f"kernels are not checked with {label(variant)}, since the original fails there"
                )
        uses = [case["use"] for case in self._variants if "use" in case]
        self._facts |= {"dims": self._dims, "uses": uses}
        self._facts["autocast"] = [name for name in ("bfloat16", "float16") if self._ignores_autocast(name)]
        return warnings

    def tests(self) -> Sequence[Case]:
        return [*sizes.checked(self._dims, self._spec["timed"]), *self._variants]

    def benchmarks(self) -> Sequence[Case]:
        timed: list[Case] = self._spec["timed"]
        if self._spec["dims"]:
            return timed
        first = self._spec["tensors"][0]["shape"]  # No size varies, so this names the one case.
        return [{"shape": "x".join(map(str, first)) or "scalar"}]

    def sanitizer_cases(self) -> Sequence[Case]:
        """The sanitizer turns torch's allocator off, and a CUDA graph cannot be captured without it."""
        return [*sizes.checked(self._dims, self._spec["timed"]), *self.benchmarks()]

    def saved_for_backward(self, data: Json) -> list[torch.Tensor]:
        return list(data["calls"][0]["tensors"]) if self._spec["backward"] else []

    def generate(self, case: Case, seed: int) -> Json:
        return self._inputs.generate(case, seed)

    def reference(self, data: Json) -> Any:
        result = in_a_row([self._runner], data["calls"]) if "use" in data else self._runner(data)
        return tree_map_only(torch.Tensor, torch.Tensor.detach, result)

    def form(self, case: Case) -> Form:
        written = frozenset() if "use" in case else self._inputs.written
        return Form(updated=written, compared=written)

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        """Float64 is slow, so the original's rounding error is measured only where it may matter."""
        errors, is_varied = self._errors[label(case)], "inputs" in case or "weights" in case
        if not check.mismatch(output, expected, errors, is_varied):
            return None
        is_small = any(is_inexact(each) and each.numel() < FEW_ELEMENTS for each in tensors(expected))
        deadline = time.monotonic() + DRAW_SECONDS
        for seed in range(0 if errors else MORE_DRAWS):
            if not is_small and time.monotonic() > deadline:
                break
            other = self.generate(case, seed)
            exact = rounding.in_float64(functools.partial(self.reference, other))
            check.measure(self.reference(other), exact, errors)
        check.measure(expected, rounding.in_float64(lambda: self.reference(data)), errors)
        return self._without_values(check.mismatch(output, expected, errors, is_varied))

    def write_mismatch(self, case: Case, data: Any, index: int, got: Any, wanted: Any) -> str | None:
        return self._without_values(super().write_mismatch(case, data, index, got, wanted))

    def _without_values(self, reason: str | None) -> str | None:
        """A reason goes into prompts, and a result can be a copy of a weight, or of an example's value."""
        if not reason or not (self._spec["from_examples"] or "module" in self._spec):
            return reason
        return QUOTED_VALUES.sub(
            lambda found: (
                f"the first is at {found[1]}"
                + f", and is {found[2]}" * (found[2].lstrip("-") in ("nan", "inf", "0"))
            ),
            reason,
        )

    def take_faster_baseline(self, eager: Sequence[float], compiled: Sequence[float]) -> None:
        wins = [theirs < ours for ours, theirs in zip(eager, compiled, strict=True)]
        self._facts["eager"] = [
            ours / min(ours, theirs) for ours, theirs in zip(eager, compiled, strict=True)
        ]
        if where := [case for case, won in zip(self._spec["timed"], wins, strict=True) if won]:
            self.baseline = programs.compiled(self._spec, where)
            self.baseline_name = "torch.compile" if all(wins) else "the faster of eager and torch.compile"

    def files(self) -> dict[str, str]:
        spec = {key: self._spec[key] for key in FOR_THE_WORKER if key in self._spec}
        spec["tensors"] = [
            {key: each[key] for key in ("name", "path") if key in each} for each in self._spec["tensors"]
        ]
        return self._problem.files | {f"{self.entry}.py": ADAPTER.format(spec=spec)}

    def brief(self) -> Brief:
        timed = [label(case) for case in self.ranked()]
        return Brief(
            self.name,
            describing.for_a_model(self._spec | self._facts, self.device.type),
            timed[0] if len(timed) == 1 else f"the geometric mean of {len(timed)} shapes",
            self.baseline_name,
            None,
            "function",
            sources=self._spec["excerpts"],
            timed=timed,
            entry_point=programs.entry_point(self._spec),
            facts=self._facts,
        )

    def _check_range(self) -> list[str]:
        """Between its examples, a function may have sizes that it cannot take, such as odd ones."""
        if not self._spec["from_examples"]:
            return []
        timed, between = self._spec["timed"], sizes.checked(self._dims, self._spec["timed"])
        most = MOST_GROWTH * max(sizes.bytes_at(self._spec, case) for case in timed)
        if any(sizes.bytes_at(self._spec, case) > most for case in between):
            cause = "some mixes of the examples' sizes are far larger than any example"
        elif not all(map(self._is_usable, between)):
            cause = "the original fails at some sizes between the examples'"
        else:
            return []
        self._dims = {
            name: {"sizes": sorted({case[name] for case in self._spec["timed"]})} for name in self._dims
        }
        return [f"{cause}, so kernels are for the examples' sizes only"]

    def _ignores_autocast(self, dtype: str) -> bool:
        """Whether autocast leaves the original's results as they are, so that a kernel may run under it."""
        data = self.generate(self._spec["timed"][-1], 1)
        compute = functools.partial(in_a_row, [self._runner], data["calls"])
        return examining.ignores_autocast(compute, self.device, getattr(torch, dtype))

    def _is_usable(self, case: Case) -> bool:
        try:
            data = self.generate(case, 1)
            with _refusing_waits() if case.get("use") == "a CUDA graph" else contextlib.nullcontext():
                self.reference(data)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # noqa: BLE001 - the user's code may raise anything
            return False
        return True

    @functools.cached_property
    def _runner(self) -> Runner:
        sys.path.insert(0, str(builds.unpacked(self._problem.files)))
        return Runner(self._spec)

    @functools.cached_property
    def _inputs(self) -> Inputs:
        return Inputs(self._spec, self._runner, self.device)


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Code that waits for the GPU cannot be captured in a graph."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
