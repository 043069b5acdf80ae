"""A KernelBench problem as a task, with a check that is stricter than KernelBench's own."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from ... import rounding
from ...closeness import copied, is_inexact, tensors
from ...protocol import Brief, Json, Problem
from ...task import ALLOW_TF32, Case, Form, Task, label
from . import EAGER, FORMAT, facts
from .check import LAW, VARIED, Check
from .reference import Reference
from .variations import SCALES, VARIED_WEIGHTS, Variations

OWN: Case = {"inputs": "get_inputs()"}
WEIGHTS: Case = {"model": VARIED_WEIGHTS}
FEW_ELEMENTS, MORE_DRAWS = (
    1000,
    4,
)  # A small output can be exact by luck, so its error is measured more often.

DESCRIPTION = """\
Write a faster `Model`, the PyTorch module in reference.py. This is a KernelBench problem.

- The program is one file that defines `class ModelNew(torch.nn.Module)`. It stands alone: it cannot import \
reference.py, so it repeats whatever it needs from there.
- It is built with `get_init_inputs()` on the CPU after `torch.manual_seed(42)`, and then moved to the \
device, which also casts its floating-point parameters and buffers to the task's dtype. \
To get `Model`'s weights, create the same layers and parameters in the same order. After that, \
`__init__` may transpose or fold them.
- It is called as `model(*get_inputs())` under `torch.no_grad()`, in training mode: batch norm uses the \
batch's statistics. {precision} Other dtypes stay as they are, but accept a boolean mask as floats too.
- It returns what `Model` returns, with the same shapes and dtypes, and any strides. \
It also does all else that `Model` does: \
it writes the same values into its inputs, and updates the same buffers, such as running statistics. If \
`Model` draws random numbers, draw them with the same PyTorch calls, since each call has another seed.
- Every element must be within `atol + {law:g} * |expected|`, where `atol` is {law:g}, or 1% of the standard \
deviation of the expected tensor if that is less. Integers must be equal.
- It is also checked, but not timed, on inputs that are signed, negated, or scaled by 3 or by 0.01, and with \
other weights, in which a norm's ones and zeros take other values and signs, and random draws may be wider. \
There, every element must be \
within 2% of `|expected|` plus 2% of the standard deviation. So assume no sign, range or initial value."""
HIDDEN_TESTS = """
- Negated and scaled inputs must also meet `0.001 + 0.001 * |expected|`, as in KernelBench-Verified."""
PRECISIONS = {
    "fp32": "On a GPU, `Model`'s matrix products are in full float32, and its convolutions may use TF32.",
    "tf32": "On a GPU, `Model`'s matrix products and convolutions use TF32.",
    "fp16": "Weights and inputs in float32 are cast to float16.",
    "bf16": "Weights and inputs in float32 are cast to bfloat16.",
}
ADAPTER = """\
from evolve.evaluator.formats.kernelbench.models import candidate

custom_kernel = candidate({source!r}, {setup!r})
"""


class KernelBench(Task):
    trusted = False
    baseline_name = "eager PyTorch"
    entry = "_adapter"
    timeout = 120.0
    tight_loop = True

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self.name, self._source = problem.name, problem.files["reference.py"]
        self.precision = problem.spec.get("precision", "fp32")
        self.timing = (
            "bare" if self.precision == "tf32" else "fill"
        )  # KernelBench-Verified does not flush L2.
        self.description = DESCRIPTION.format(precision=PRECISIONS[self.precision], law=LAW[self.precision])
        self.description += HIDDEN_TESTS * (self.precision == "tf32")
        self.baseline = self._source.rstrip() + EAGER
        self.compiled = FORMAT.seeds(problem, device.type)["torch.compile"]
        self.baseline_tf32 = self.baseline + ALLOW_TF32 if self.precision == "fp32" else None
        self._noise: dict[str, dict[str, float]] = defaultdict(dict)  # By case, and by place in the output.
        self._facts: Json = {}

    def prepare(self) -> list[str]:
        """Run the model a few times, to learn how it can be judged."""
        sample = self.reference(self.generate(OWN, 1))
        self._check = Check(self.precision, self._reference.has_half_floats, sample)
        self._variations = Variations(self._source, self._reference, self._check, sample)
        if problem := self._check.mismatch(self.reference(self.generate(OWN, 1)), sample, True, {}):
            raise RuntimeError(
                f"Model gives another result when a call is repeated: {problem}. Keep its state in its "
                "attributes, and draw random numbers from the global generators"
            )
        self._facts = facts.of(self._reference, sample)
        return self._variations.warnings

    def tests(self) -> Sequence[Case]:
        variations = self._variations
        return [{"inputs": name} for name in variations.of_inputs] + [WEIGHTS] * bool(variations.runner)

    def benchmarks(self) -> Sequence[Case]:
        return [OWN]

    def weakness_cases(self) -> list[Case]:
        """The tests have the ranked shapes too, so a kernel cannot tell them apart and has to pass all."""
        return [OWN, *self.tests()]

    def generate(self, case: Case, seed: int) -> Any:
        if case == WEIGHTS:
            return self._variations.generate(seed // 2)
        return self._reference.generate(
            seed, None if case == OWN else self._variations.of_inputs[case["inputs"]]
        )

    def reference(self, data: Any) -> Any:
        if isinstance(data, dict):
            return self._variations.call(data)
        runner = self._reference.runner
        runner.prepare()
        output = runner(data)
        # The next call would overwrite an output that is part of the state.
        return copied(output) if self._reference.carried else output

    def form(self, case: Case) -> Form:
        written, calls = self._reference.written, self._variations.calls if case == WEIGHTS else 1
        each = frozenset(
            index + call * self._reference.input_count for index in written for call in range(calls)
        )
        return Form(updated=each, compared=each)

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        """Float64 is slow, so the reference's rounding error is measured only where it may matter."""
        if case == WEIGHTS:  # A solution need not keep the reference's plain attributes.
            kept = {name: expected["changes of state"].get(name) for name in output["absent"].split()}
            output = output | {"absent": "", "changes of state": output["changes of state"] | kept}
        is_varied, noise = case != OWN, self._noise[label(case)]
        is_hidden_test = self.precision == "tf32" and case.get("inputs") in SCALES
        if is_hidden_test and (problem := self._check.harness_mismatch(output, expected, True)):
            return problem
        problem = self._check.mismatch(output, expected, is_varied, noise)
        if problem and (is_varied or not self._check.harness_mismatch(output, expected, False)):
            is_small = any(is_inexact(each) and each.numel() < FEW_ELEMENTS for each in tensors(expected))
            for seed in range(MORE_DRAWS if is_small and not noise else 0):
                self._measure_noise(self.generate(case, seed), None, noise)
            self._measure_noise(data, expected, noise)
            problem = self._check.mismatch(output, expected, is_varied, noise)
        return problem

    def _measure_noise(self, data: Any, expected: Any, noise: dict[str, float]) -> None:
        exact = rounding.in_float64(lambda: self.reference(data))
        for place, allowed in rounding.allowances(
            self.reference(data) if expected is None else expected, exact
        ).items():
            noise[place] = max(noise.get(place, 0), allowed)

    def write_tolerance(self, case: Case) -> float:
        return min(VARIED, 10 * self._check.law) if case == OWN else VARIED

    def files(self) -> dict[str, str]:
        """There is no reference.py: a program that imported it would pass here and fail in KernelBench."""
        return {f"{self.entry}.py": ADAPTER.format(source=self._source, setup=asdict(self._reference.setup))}

    def brief(self) -> Brief:
        sources = {"reference.py": self._source}
        return Brief(
            self.name,
            self.description,
            label(OWN),
            self.baseline_name,
            None,
            "kernelbench",
            self.timing,
            sources,
            facts=self._facts,
        )

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(self._source, self.device, self.precision)
