"""Chooses the variations of inputs and weights on which a solution can fairly be judged."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ... import rounding
from ...closeness import is_inexact, pieces, spread, tensors
from ...protocol import Json
from .. import state
from . import models, weights
from .check import Check
from .inputs import Variation
from .reference import Reference, may_fail

SIGNED, VARIED_WEIGHTS = "signed", "varied weights"
SCALES = {"times 3": 3.0, "times 0.01": 0.01, "negated": -1.0}  # Those of KernelBench-Verified.
DEVIATIONS = (2.0, 0.5)  # 2.0 reaches every activation's nonlinear part. Long products need 0.5.
MAX_DRAWS_TRIED = 8
CALLS = 3  # Of a model with state. A small input gets more, since state can take a while to matter.
MORE_CALLS, SMALL_BYTES = 12, 1 << 20
GAINS = (1.5, 2, 2.5)  # For the random weights. A layer with a ReLU keeps its input's size at about 2.5.
DEEP = 4  # The fewest weight matrices at which the input may fade out.
LIVE_SHARE = 0.05  # Of the output's standard deviation, that has to come from the input.
MOSTLY = 0.75  # A variation must keep this share of the finite outputs. Only those are compared.
TF32_MASK = -1 << 13
# These have a device-side assert on the range of their input, which would kill the CUDA context.
ASSERTING = re.compile(r"\b(BCELoss|binary_cross_entropy|bernoulli_?|multinomial|poisson)\b")


class Variations:
    def __init__(self, source: str, reference: Reference, check: Check, sample: Any) -> None:
        self._reference, self._check, self._finite = reference, check, _finite_share(sample)
        self._asserts = bool(ASSERTING.search(source))
        self.warnings: list[str] = []
        self._allows_tf32 = True
        # A TF32 kernel fails on the problem's own inputs if they are unstable, so no variation need pass one.
        self._allows_tf32 = bool(self._first_fair([Variation()]))
        found = {SIGNED: self._signed()}
        for name, scale in SCALES.items():
            found[name] = self._first_fair([Variation(scale)] if not self._asserts or 0 < scale < 1 else [])
        self.of_inputs = {name: variation for name, variation in found.items() if variation}
        if unused := [name for name in found if not found[name]]:
            cause = "asserts the range of its inputs" if self._asserts else "fails, overflows or is unstable"
            self._warn(f"inputs that are {' or '.join(unused)}", cause)
        self.runner: models.Runner | None = None  # The reference with varied weights.
        if reference.carried or tensors(state.values(reference.runner.model)):
            self._vary_weights()

    def generate(self, seed: int) -> Json:
        """What `Runner` takes for the case with varied weights."""
        calls = [self._reference.generate(seed + call, self._inputs) for call in range(self.calls)]
        return {"weights": self._weights, "gain": self._gain, "state": self._state, "calls": calls}

    def call(self, data: Json) -> Json:
        assert self.runner
        self._fresh.restore()
        return self.runner.in_a_row(data)

    def _signed(self) -> Variation | None:
        """As many of the draws as can be signed."""
        count = self._reference.inputs.draws
        if self._asserts or not count:
            return None
        if everything := self._first_fair([Variation(deviation=deviation) for deviation in DEVIATIONS]):
            return everything
        some = Variation(deviation=DEVIATIONS[0], draws=frozenset())
        for draw in range(min(count, MAX_DRAWS_TRIED) if count > 1 else 0):
            some = self._first_fair([replace(some, draws=(some.draws or frozenset()) | {draw})]) or some
        if some.draws:
            self._warn("signs in every input", "fails, overflows or is unstable")
        return some if some.draws else None

    def _first_fair(self, variations: list[Variation]) -> Variation | None:
        reference = self._reference

        def call(data: Any) -> Any:
            reference.runner.prepare()
            return reference.runner(data)

        return next(
            (each for each in variations if self._is_fair(reference.generate(models.SEED, each), call)), None
        )

    def _vary_weights(self) -> None:
        reference = self._reference
        is_small = sum(each.nbytes for each in tensors(reference.generate(1))) < SMALL_BYTES
        self.calls = (
            1 if not reference.carried else MORE_CALLS if is_small and reference.setup.resets else CALLS
        )
        found = weights.find(lambda: reference.runner.build(models.OTHER_SEED), reference.carried)
        for attempt in self._attempts(found):
            self._weights, self._inputs = attempt
            with may_fail():
                model = self._build(1)
                if self._is_fair(self.generate(1), self.call):
                    if (
                        sum(each.dim() > 1 for each in model.parameters()) >= DEEP
                        and not self._input_matters()
                    ):
                        model = self._amplified()
                    self._state = self._state_after_calls(model)
                    if found and not self._weights:
                        self._warn("other values for the weights that start as constants", "is unstable")
                    return
        self.runner = None
        self._warn("other weights, or on several calls in a row", "fails, overflows or is unstable")

    def _build(self, gain: float) -> Any:
        problem, self._gain = self._reference.problem, gain
        self.runner = models.Runner(problem.Model, problem, self._reference.setup, self._weights, gain)
        self._fresh, self._state = state.Checkpoint(self.runner.model), list[Any]()
        return self.runner.model

    def _amplified(self) -> Any:
        """The model with the least gain at which its input matters, or with none. It has been called."""
        for gain in GAINS:
            with may_fail():
                model = self._build(gain)
                if self._input_matters() and self._is_fair(self.generate(1), self.call):
                    return model
        model = self._build(1)
        self.call(self.generate(1))
        return model

    def _input_matters(self) -> bool:
        first, second = (_floats(self.call(self.generate(seed))) for seed in (1, 1 + self.calls))
        both = zip(first, second, strict=True)
        return any(spread(a.float() - b.float()) >= LIVE_SHARE * spread(a) for a, b in both)

    def _attempts(
        self, found: list[weights.Weight]
    ) -> Iterator[tuple[list[weights.Weight], Variation | None]]:
        """From the boldest to the mildest."""
        if found and not self._asserts:
            yield (
                [each._replace(may_flip_sign=each.is_parameter) for each in found],
                self.of_inputs.get(SIGNED),
            )
            yield found, None
        elif SIGNED in self.of_inputs:
            yield [], self.of_inputs[SIGNED]
        yield [], None

    def _state_after_calls(self, model: torch.nn.Module) -> list[Any]:
        """Name, shape and dtype of each value that calls change, and whether a solution has to keep it."""
        values, registered = state.values(model), model.state_dict().keys()
        carried = {name: torch.as_tensor(values[name]) for name in self._reference.carried if name in values}
        return [
            (
                name,
                tuple(value.shape),
                torch.float64 if value.is_floating_point() else value.dtype,
                name in registered,
            )
            for name, value in carried.items()
            if not name.endswith(
                "num_batches_tracked"
            )  # F.batch_norm does not count it, and nothing reads it.
        ]

    def _is_fair(self, data: Any, call: Callable[[Any], Any]) -> bool:
        """Whether the answer is mostly finite, and stays in tolerance once the inputs are cut to TF32."""
        with may_fail():
            rough = _floats(call(tree_map_only(torch.Tensor, _cut_to_tf32, data)))
            answer = _floats(call(data))
            if _finite_share(answer) <= MOSTLY * self._finite:
                return False
            if not self._allows_tf32 or not self._check.mismatch(rough, answer, True, {}):
                return True
            noise = rounding.allowances(answer, rounding.in_float64(lambda: _floats(call(data))))
            return not self._check.mismatch(rough, answer, True, noise)
        return False

    def _warn(self, what: str, cause: str) -> None:
        self.warnings.append(f"kernels are not checked on {what}, since the reference {cause} there")


def _floats(output: Any) -> list[torch.Tensor]:
    return [each.clone() for each in tensors(output) if is_inexact(each)]


def _finite_share(output: Any) -> float:
    floats = [each for each in tensors(output) if is_inexact(each) and each.numel()]
    shares = (sum(int(part.isfinite().sum()) for (part,) in pieces(each)) / each.numel() for each in floats)
    return min(shares, default=1.0)


def _cut_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    is_float32 = tensor.dtype == torch.float32
    return (tensor.view(torch.int32) & TF32_MASK).view(torch.float32) if is_float32 else tensor.clone()
