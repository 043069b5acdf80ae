"""A KernelBench problem as a task, with a check that is stricter than KernelBench's own."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...closeness import difference
from ...protocol import Brief, Problem
from ...task import Case, Form, Task, label
from . import EAGER, models, signed

OWN: Case = {"inputs": "get_inputs()"}
SIGNED: Case = {"inputs": "signed"}

TOLERANCE = 0.999e-4  # Just inside KernelBench's 1e-4, which is relative to the candidate's output.
SPREAD_SHARE = 0.01  # The absolute tolerance is at most this share of the output's standard deviation.
SIGNED_TOLERANCE = 0.02
TF32_MASK = -1 << 13

DESCRIPTION = """\
Write a faster `Model`, the PyTorch module in reference.py. This is a KernelBench problem.

- The program is one file that defines `class ModelNew(torch.nn.Module)`. It stands alone: it cannot import \
reference.py, so it repeats whatever it needs from there.
- It is built once, as `ModelNew(*get_init_inputs())` on the CPU after `torch.manual_seed(42)`, and then \
moved to the device in float32. To get `Model`'s weights, create the same layers and parameters in the same \
order.
- It is called as `model(*get_inputs())` under `torch.no_grad()`, in training mode: batch norm uses the \
batch's statistics. Input tensors are on the device and are cast to float32, masks too. Integers and \
booleans keep their type only if `Model` cannot run on floats.
- It returns what `Model` returns, with the same shapes and dtypes.
- Every element must be within `atol + 1e-4 * |expected|`, where `atol` is 1e-4, or 1% of the standard \
deviation of the expected tensor if that is less. Integers must be equal. `Model` runs with PyTorch's \
defaults, so on a GPU its matrix products are in full float32, and its convolutions may use TF32.
- It is also checked, but not timed, on inputs of the same shapes for which `torch.rand` and `torch.randn` \
give signed normal values, with a standard deviation of up to 2. There, every element must be within 2% of \
`|expected|` plus 2% of the expected tensor's standard deviation. So assume no sign or range of the inputs."""
ADAPTER = """\
from evolve.evaluator.formats.kernelbench.models import candidate

custom_kernel = candidate({source!r}, {device!r})
"""


class KernelBench(Task):
    trusted = False
    description = DESCRIPTION
    baseline_name = "eager PyTorch"
    entry = "_adapter"
    timeout = 120.0
    tight_loop = True

    def __init__(self, problem: Problem, device: torch.device) -> None:
        super().__init__(device)
        self.name = problem.name
        self._source = problem.files["reference.py"]
        self.baseline = self._source.rstrip() + EAGER
        self._written: frozenset[int] | None = None  # Which inputs the model writes to.
        self._takes_floats: bool | None = None

    def tests(self) -> Sequence[Case]:
        return [SIGNED]

    def benchmarks(self) -> Sequence[Case]:
        return [OWN]

    def weakness_cases(self) -> list[Case]:
        """The test has the ranked shapes too, so a kernel cannot tell it apart and has to pass both."""
        return [self.ranked()[-1], self.tests()[0]]

    def generate(self, case: Case, seed: int) -> list[Any]:
        plan = self._plan if case == SIGNED else None
        return self._inputs(seed, signed.Redraw(plan) if plan else None)

    def reference(self, data: Any) -> Any:
        """Inputs can be gigabytes, so they are copied only until the model is known not to modify them."""
        if self._written == frozenset():
            return self._model(data)
        copy = tree_map_only(torch.Tensor, torch.clone, data)
        output = self._model(copy)
        pairs = enumerate(zip(_tensors(data), _tensors(copy), strict=True))
        # `_version` also counts a write that changes no value, such as an in-place ReLU of positive inputs.
        self._written = frozenset(i for i, (old, new) in pairs if new._version or not torch.equal(old, new))
        return output

    def form(self, case: Case) -> Form:
        if self._written is None:
            self.reference(self.generate(OWN, models.SEED))
        return Form(updated=self._written or frozenset())

    def mismatch(self, case: Case, data: Any, output: Any, expected: Any) -> str | None:
        for place, got, wanted in _pairs(output, expected):
            if wrong := _difference(got, wanted, case):
                return f"in output{place}, {wrong}" if place else wrong
        return None

    def files(self) -> dict[str, str]:
        """No reference.py: a program that imported it would pass here and fail in KernelBench."""
        return {f"{self.entry}.py": ADAPTER.format(source=self._source, device=self.device.type)}

    def brief(self) -> Brief:
        sources = {"reference.py": self._source}
        return Brief(
            self.name, self.description, label(OWN), self.baseline_name, None, "kernelbench", sources=sources
        )

    @functools.cached_property
    def _problem(self) -> ModuleType:
        return models.execute(self._source)

    @functools.cached_property
    def _model(self) -> models.Runner:
        return models.Runner(self._problem.Model, self._problem, self.device)

    @functools.cached_property
    def _plan(self) -> signed.Plan | None:
        return signed.choose(self._source, self._is_stable)

    def _inputs(self, seed: int, redraw: signed.Redraw | None) -> list[Any]:
        data = self._draw(seed, redraw)
        if redraw and any(map(_is_index, data)):  # An index computed from signed values could be invalid.
            own = [value if _is_index(value) else None for value in self._draw(seed, None)]
            data = [value if index is None else index for value, index in zip(data, own, strict=True)]
        return self._cast(data)

    def _draw(self, seed: int, redraw: signed.Redraw | None) -> list[Any]:
        get_inputs = self._problem.get_inputs

        def on(device: torch.device) -> list[Any]:
            models.seed(seed)
            if redraw:
                redraw.count = 0
            with device, redraw or contextlib.nullcontext():
                return list(tree_map_only(torch.Tensor, lambda x: x.detach().to(self.device), get_inputs()))

        if self.device.type != "cpu":  # Much faster, but it may fail: the file was written for the CPU.
            with _may_fail():
                return on(self.device)
        return on(torch.device("cpu"))

    def _cast(self, data: list[Any]) -> list[Any]:
        """Cast every tensor to float32, as KernelBench does. If that breaks the model, only the floats."""

        def cast(everything: bool) -> list[Any]:
            return [
                x.float() if isinstance(x, torch.Tensor) and (everything or x.is_floating_point()) else x
                for x in data
            ]

        if self._takes_floats is None and any(not x.is_floating_point() for x in _tensors(data)):
            works = False
            with _may_fail():
                self.reference(cast(everything=True))
                works = True
            self._takes_floats = works
        return cast(everything=bool(self._takes_floats))

    def _is_stable(self, redraw: signed.Redraw) -> bool:
        """Whether the answer is finite, and stays within tolerance when the inputs are truncated to TF32."""
        with _may_fail():
            data = self._inputs(models.SEED, redraw)
            exact = [x for x in _tensors(self.reference(data)) if x.is_floating_point()]
            if not all(math.isfinite(_deviation(x)) for x in exact):
                return False
            data = tree_map_only(torch.Tensor, _truncate_to_tf32, data)
            rough = [x for x in _tensors(self.reference(data)) if x.is_floating_point()]
            return self.mismatch(SIGNED, data, rough, exact) is None
        return False


@contextlib.contextmanager
def _may_fail() -> Iterator[None]:
    """For an attempt that has a fallback. If the problem itself is broken, the fallback will say so."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:  # noqa: BLE001 - the problem's code may raise anything
        return


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _truncate_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    return (tensor.view(torch.int32) & TF32_MASK).view(torch.float32)


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)


def _pairs(output: Any, expected: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(expected, dict | tuple | list):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from _pairs(output[key], expected[key], f"{place}[{key!r}]")
    else:
        yield place, output, expected


def _difference(got: Any, wanted: Any, case: Case) -> str | None:
    if isinstance(wanted, float):
        got, wanted = torch.tensor([got, wanted], dtype=torch.float64)
    if not isinstance(wanted, torch.Tensor):
        return None if got == wanted else f"returned {got!r:.60}, expected {wanted!r:.60}"
    if not (wanted.numel() and (wanted.is_floating_point() or wanted.is_complex())):
        return difference(got, wanted)
    if case == SIGNED:
        return difference(got, wanted, SIGNED_TOLERANCE, SIGNED_TOLERANCE * _spread(wanted))
    return difference(got, wanted, TOLERANCE, min(TOLERANCE, SPREAD_SHARE * _spread(wanted)))


def _spread(tensor: torch.Tensor) -> float:
    """The standard deviation of the finite elements, or their magnitude if they are all equal."""
    if not math.isfinite(deviation := _deviation(tensor)):
        tensor = tensor[tensor.isfinite()]
        deviation = _deviation(tensor)
    if not (tensor.numel() and math.isfinite(deviation)):
        return 0.0
    return deviation or float(tensor[(0,) * tensor.dim()].abs())


def _deviation(tensor: torch.Tensor) -> float:
    return float(tensor.std(correction=0)) if tensor.numel() else 0.0
