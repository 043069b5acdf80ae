"""Signed inputs for a KernelBench problem. Its own are in [0, 1), where a kernel could skip a ReLU.

The random draws inside `get_inputs` are replaced, not its results. So whatever it builds from them is still
symmetric, triangular, a mask or a distribution.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)
DEVIATIONS = (2.0, 0.5)  # 2.0 reaches every activation's nonlinear part. Long products need 0.5.
MAX_TRIED = 8
# These have a device-side assert on the range of their input, which would kill the CUDA context.
ASSERTING = re.compile(r"\b(BCELoss|binary_cross_entropy|bernoulli_?|multinomial|poisson)\b")


@dataclass(frozen=True)
class Plan:
    deviation: float
    draws: frozenset[int] | None = None  # Which draws of `get_inputs` to replace, by order. None is all.


class Redraw(TorchFunctionMode):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan = plan
        self.count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in DRAWS and result.numel() > 1:  # A single number is a scale.
            if self._plan.draws is None or self.count in self._plan.draws:
                result.detach().normal_(0, self._plan.deviation)
            self.count += 1
        return result


def choose(source: str, is_stable: Callable[[Redraw], bool]) -> Plan | None:
    """The plan that changes the inputs most while the reference stays finite and stable, if there is one."""
    if ASSERTING.search(source):
        return None
    for deviation in DEVIATIONS:
        if is_stable(redraw := Redraw(Plan(deviation))):
            return Plan(deviation)
    draws = frozenset[int]()
    for draw in range(min(redraw.count, MAX_TRIED) if redraw.count > 1 else 0):
        if is_stable(Redraw(Plan(DEVIATIONS[0], draws | {draw}))):
            draws |= {draw}
    return Plan(DEVIATIONS[0], draws) if draws else None
