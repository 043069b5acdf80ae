"""A GPU MODE problem as a task. Its own reference.py makes the inputs and judges the outputs."""

import contextlib
import functools
import importlib
import random
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from ...closeness import tensors
from ...ipc.layout import Layout, same
from ...protocol import Brief, Problem
from ...sandbox import builds
from ...task import ALLOW_TF32, Case, Form, Task, label
from . import EAGER, FORMAT

DEFAULT_TIMEOUT = 180.0
INTERFACE = "The program defines `custom_kernel(data)`, which does what `ref_kernel(data)` does."
MEANS = {"mean": "the mean", "geom": "the geometric mean"}


class GpuMode(Task):
    trusted = False
    baseline = EAGER
    baseline_tf32 = EAGER + ALLOW_TF32
    baseline_name = "the reference"
    seed_bits = 30  # Generators add to the seed, and some hand it to a library that takes 32 bits.
    ranked_first = True  # The leaderboard times in a fresh process, which has not run the tests.

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self._problem, spec = problem, problem.spec
        self.name = problem.name
        self.compiled = FORMAT.seeds(problem, device.type)["torch.compile"]
        self.leaderboard = problem.name if spec["gpus"] else None  # Only a problem set gives it GPUs.
        self.description = f"{spec['description']}\n\n{INTERFACE}".lstrip()
        self.ranking, self.timing = spec["ranking_by"], spec["timing"]
        self.timeout = spec["timeout"] or DEFAULT_TIMEOUT
        self._seeded = any("seed" in case for case in spec["tests"] + spec["benchmarks"])
        self._forms: dict[str, Form] = {}
        self._draws_on_device = True

    def tests(self) -> list[Case]:
        return _unseeded(self._problem.spec["tests"])

    def benchmarks(self) -> list[Case]:
        return _unseeded(self._problem.spec["benchmarks"])

    def files(self) -> dict[str, str]:
        return self._problem.files

    def generate(self, case: Case, seed: int) -> Any:
        data = self._draw(case | {"seed": seed} if self._seeded else case, seed)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), data)

    def _draw(self, arguments: Case, seed: int) -> Any:
        """Generate the inputs on the GPU if the generator allows it. Some take ten seconds on the CPU."""
        generate_input = self._module.generate_input
        for set_seed in (random.seed, numpy.random.seed, torch.manual_seed):
            set_seed(seed)
        if self._draws_on_device and self.device.type != "cpu":
            try:
                with self.device:
                    return generate_input(**arguments)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):
                self._draws_on_device = False
        return generate_input(**arguments)

    def reference(self, data: Any) -> Any:
        return self._module.ref_kernel(data)

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        verdict = self._module.check_implementation(data, output)
        if isinstance(verdict, tuple | list):
            passed, message = verdict
        elif verdict is None or isinstance(verdict, str):
            passed, message = not verdict, verdict
        else:
            passed, message = verdict, None
        return None if passed else str(message or "the task's check refuses it")

    def form(self, case: Case) -> Form:
        if label(case) not in self._forms:
            self._forms[label(case)] = self._find_form(case)
        return self._forms[label(case)]

    def _find_form(self, case: Case) -> Form:
        """Run the task once. A tensor that the generator leaves uninitialised is an output buffer."""
        with _marking_empty_memory():
            data = self.generate(case, 1)
        given = tensors(data)
        outputs = frozenset(index for index, tensor in enumerate(given) if _is_marked(tensor))
        inputs, answer = Layout(self.device, compact=False), Layout(self.device)
        inputs.add(data)
        before = [
            (part.clone(), tensor._version) for (_, part), tensor in zip(inputs.placed, given, strict=True)
        ]
        answer.add(result := self.reference(data))
        written = frozenset(
            index
            for index, (content, version) in enumerate(before)
            if given[index]._version != version or not same(inputs.placed[index][1], content)
        )
        storages = {tensor.untyped_storage().data_ptr() for tensor in tensors(result)}
        returned = frozenset(i for i in written if given[i].untyped_storage().data_ptr() in storages)
        results = returned & outputs | self._only_overwritten(case, returned - outputs, result)
        return Form(outputs, written - outputs, answer.end, written - results)

    def _only_overwritten(self, case: Case, indices: frozenset[int], result: Any) -> frozenset[int]:
        """Those whose contents do not affect the result. They are buffers, which a kernel need not use."""

        def is_unread(index: int) -> bool:
            data = self.generate(case, 1)
            if not (tensor := tensors(data)[index]).is_floating_point():
                return False
            tensor.detach().fill_(torch.nan)
            nans = [
                sum(int(each.isnan().sum()) for each in tensors(x)) for x in (self.reference(data), result)
            ]
            return nans[0] == nans[1]

        return frozenset(filter(is_unread, indices))

    def brief(self) -> Brief:
        timed = [label(case) for case in self.ranked()]
        return replace(
            super().brief(),
            ranked=timed[0] if len(timed) == 1 else f"{MEANS[self.ranking]} of {len(timed)} cases",
            format="gpu_mode",
            timing=self.timing,
            sources={"reference.py": self._problem.files["reference.py"]},
            timed=timed,
            tested=list(dict.fromkeys(label(case) for case in self.tests() if case not in self.ranked())),
            gpus=self._problem.spec["gpus"],
        )

    @functools.cached_property
    def _module(self) -> ModuleType:
        """The files import each other by bare names, so a process can hold one problem at a time."""
        sys.path.insert(0, str(builds.unpacked(self._problem.files)))
        for name in self._problem.files:
            sys.modules.pop(name.removesuffix(".py"), None)
        return importlib.import_module("reference")


def _unseeded(cases: list[Case]) -> list[Case]:
    """The cases without `seed`, since each call gets a secret one. Lists become tuples, as in eval.py."""
    return [
        {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in case.items()
            if key != "seed"
        }
        for case in cases
    ]


@contextlib.contextmanager
def _marking_empty_memory() -> Iterator[None]:
    """In this mode, `torch.empty` fills a tensor with NaN, or with its type's largest integer."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # The public one imports Inductor.
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def _is_marked(tensor: torch.Tensor) -> bool:
    with contextlib.suppress(RuntimeError, TypeError):  # A type that torch can store, but not compare.
        if tensor.is_floating_point() or tensor.is_complex():
            return bool(tensor.numel() and tensor.isnan().all())
        return bool(tensor.numel() and (tensor == torch.iinfo(tensor.dtype).max).all())
    return False
