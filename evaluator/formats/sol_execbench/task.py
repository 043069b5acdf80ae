"""A definition and its workloads as a task. Every workload is checked and timed, and counts alike."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import msgspec
import torch

from ... import rounding
from ...closeness import copied, pairs, tensors
from ...judge.trial import running
from ...protocol import Brief, Fault, Json, Problem
from ...sandbox import builds
from ...task import ALLOW_TF32, Case, Form, Task, label
from ..function.portable import flatten, flatten_result
from . import check, describing, programs, values
from .inputs import Inputs, dtype_of
from .results import as_outputs
from .spec import Spec
from .workloads import FLASHINFER, SOL, Workload

SCREENED = 6
VARIED, TWICE = {"norm parameters": "varied"}, {"used as": "two calls in a row"}
WIDER_IF_VARIED = 4  # A workload's tolerance was chosen for the values that its project draws.
ADAPTER = (
    "from {module} import Candidate\n\ncustom_kernel = Candidate({inputs}, {outputs!r}, {takes_dicts})\n"
)


class SolExecBench(Task):
    trusted = False
    entry = "_adapter"
    timeout = 120.0
    ranking = "geom"
    ranked_first = True
    tight_loop = True
    seed_bits = 62

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self._problem, self._spec, self.name = problem, Spec.of(problem), problem.name
        self._definition, self._cases = self._spec.definition, self._spec.cases
        self._workloads = dict(zip(map(label, self._cases), self._spec.workloads, strict=True))
        self._dtypes = {name: each.torch_dtype for name, each in self._definition.outputs.items()}
        self.baseline, self.baseline_name = self._definition.reference, "the reference"
        self.compiled = programs.compiled(self._spec) if self._spec.compile else None
        if any(each.dtype == "float32" and each.shape for each in self._definition.inputs.values()):
            self.baseline_tf32 = self.baseline + ALLOW_TF32
        self._calls: dict[str, Json] = {}  # By case, what the reference was seen to take and do.

    def prepare(self) -> list[str]:
        """Run the reference on each workload, to learn how it can be judged."""
        for case in self._cases:
            with running(self, case):
                self._calls[label(case)] = self._observe(case)
        warnings = []
        if self._spec.project == FLASHINFER and any(call["has_inf"] for call in self._calls.values()):
            warnings.append(
                f"the reference returns -inf, which a kernel must match, and {FLASHINFER} refuses"
            )
        first, second = (tensors(self._inputs.draw(self._spec.workloads[0], seed)) for seed in (1, 2))
        if all(map(_same, first, second)):
            warnings.append(
                "every call has the same inputs, so a kernel could replay its answer. Read the winner"
            )
        return warnings

    def tests(self) -> Sequence[Case]:
        """A screening checks both ends, where a kernel's bounds are likeliest to be wrong."""
        ends = [case for case in (self._cases[0], self._cases[-1]) if case not in self.screened()]
        small, workload = self._cases[0], self._spec.workloads[0]
        has_constants = any(
            values.kind(name, operand, operand.shape_at(workload.axes), self._spec.project).startswith(
                "norm "
            )
            for name, operand in self._definition.inputs.items()
            if workload.inputs[name].type == "random"
        )
        return [*ends, small | TWICE] + [small | VARIED] * has_constants

    def benchmarks(self) -> Sequence[Case]:
        return self._cases

    def screened(self) -> Sequence[Case]:
        """The workloads are split by size into equal groups, and the middle one of each stands for it."""
        count = len(self._cases)
        return [
            self._cases[at] for at in sorted({(2 * i + 1) * count // (2 * SCREENED) for i in range(SCREENED)})
        ]

    def sanitizer_cases(self) -> Sequence[Case]:
        return self._cases

    def generate(self, case: Case, seed: int) -> Json:
        workload = self._workloads[_key(case)]
        buffers = [
            torch.empty(each.shape_at(workload.axes), dtype=dtype_of(each), device=self.device)
            for each in self._definition.outputs.values()
        ]
        data = {
            "inputs": self._inputs.draw(workload, seed, VARIED.items() <= case.items()),
            "outputs": buffers,
        }
        return (
            data | {"next": self._inputs.draw(workload, seed + 1)} if TWICE.items() <= case.items() else data
        )

    def reference(self, data: Json) -> list[torch.Tensor]:
        return self._outputs(self._module.run(*data["inputs"]))

    def form(self, case: Case) -> Form:
        call = self._calls[_key(case)]
        count, written = call["tensors"], frozenset(call["written"])
        end = count + len(self._dtypes)
        in_next = {end + index for index in written if TWICE.items() <= case.items()}
        return Form(frozenset(range(count, end)), updated=written | in_next, compared=written)

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        bounds = self._bounds(self._workloads[_key(case)], VARIED.items() <= case.items())
        noise = functools.cache(
            lambda: rounding.allowances(expected, rounding.in_float64(lambda: self.reference(data)))
        )
        for name, (place, got, wanted) in zip(self._dtypes, pairs(output, expected), strict=True):
            if problem := check.mismatch(got, wanted, bounds, lambda: noise().get(place, 0)):  # noqa: B023
                return f"in {name}, {problem}"
        return None

    def files(self) -> dict[str, str]:
        """The reference is not among them, since a solution file has to stand alone."""
        adapter = ADAPTER.format(
            module=f"{__package__}.adapter",
            inputs=len(self._definition.inputs),
            outputs=self._dtypes,
            takes_dicts=self._spec.project == SOL,
        )
        return {f"{self.entry}.py": adapter}

    def brief(self) -> Brief:
        timed = list(self._workloads)
        written = dict.fromkeys(name for call in self._calls.values() for name in call["written_names"])
        return Brief(
            self.name,
            describing.for_a_model(self._spec, list(written)),
            timed[0] if len(timed) == 1 else f"the geometric mean of {len(timed)} workloads",
            self.baseline_name,
            None,
            self._problem.format,
            sources={"reference": self._definition.reference},
            timed=timed,
            entry_point="run",
            facts={"project": self._spec.project, "calls": self._calls},
        )

    def _observe(self, case: Case) -> Json:
        workload = self._workloads[label(case)]
        try:
            inputs = self._inputs.draw(workload, 1)
            before, generators = copied(inputs), rounding.generator_states()
            result = self._module.run(*inputs)
        except Exception as error:
            if names := [
                name
                for name, each in self._definition.inputs.items()
                if each.is_index and workload.inputs[name].type == "random"
            ]:
                error.add_note(f"The workload draws {', '.join(names)} at random. Indices have to be stored.")
            raise
        if rounding.generator_states() != generators:
            raise Fault("infra_error", "draws random numbers in its reference, which a kernel cannot match")
        names = [
            name for name, value in zip(self._definition.inputs, inputs, strict=True) for _ in tensors(value)
        ]
        written = [
            i for i, pair in enumerate(zip(tensors(inputs), tensors(before), strict=True)) if not _same(*pair)
        ]
        return {
            "tensors": len(names),
            "written": written,
            "written_names": [names[index] for index in written],
            "has_inf": any(each.itemsize > 1 and bool(each.isinf().any()) for each in self._outputs(result)),
            "tree": repr(flatten((tuple(inputs), {}), [])),
            "result": repr(flatten_result(result, [])),
            "is_as_declared": self._is_as_declared(workload, inputs),
        }

    def _is_as_declared(self, workload: Workload, inputs: list[Any]) -> bool:
        """A custom input can be anything."""
        return all(
            not tensors(value)
            if operand.shape is None
            else isinstance(value, torch.Tensor)
            and (list(value.shape), value.dtype) == (operand.shape_at(workload.axes), dtype_of(operand))
            and value.is_contiguous()
            for operand, value in zip(self._definition.inputs.values(), inputs, strict=True)
        )

    def _outputs(self, result: Any) -> list[torch.Tensor]:
        try:
            return [each.detach().to(self.device) for each in as_outputs(result, self._dtypes, self.device)]
        except ValueError as error:
            raise Fault("infra_error", f"has a reference that {error}") from None

    def _bounds(self, workload: Workload, is_varied: bool) -> check.Bounds:
        tolerance, is_sol, factor = workload.tolerance, self._spec.project == SOL, WIDER_IF_VARIED**is_varied
        tolerance = msgspec.structs.replace(
            tolerance,
            max_atol=factor * tolerance.max_atol,
            max_rtol=factor * tolerance.max_rtol,
            max_error_cap=tolerance.max_error_cap and factor * tolerance.max_error_cap,
            allow_negative_inf=tolerance.allow_negative_inf or not is_sol,
        )
        return check.Bounds(
            tolerance, is_sol, self._spec.matched_share(workload), self._spec.allows_outliers(workload)
        )

    @functools.cached_property
    def _module(self) -> ModuleType:
        """From a file, in which Triton and tracebacks can find its lines."""
        file = builds.unpacked(self._problem.files) / "reference.py"
        found = importlib.util.spec_from_file_location(f"_reference_{file.parent.name}", file)
        assert found and found.loader
        module = sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(module)
        return module

    @functools.cached_property
    def _inputs(self) -> Inputs:
        generator = self._definition.custom_inputs_entrypoint
        return Inputs(self._spec, getattr(self._module, generator) if generator else None, self.device)


def _key(case: Case) -> str:
    """The label of the workload that this case is, or is a variation of."""
    return label({name: value for name, value in case.items() if name not in (*VARIED, *TWICE)})


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By their bytes, since few operations take the narrowest dtypes."""
    return torch.equal(*(each.detach().contiguous().reshape(-1).view(torch.uint8) for each in (a, b)))
