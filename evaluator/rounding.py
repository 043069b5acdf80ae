"""The reference's own rounding error, measured against the same code run in float64.

No check of ours is tighter than a small multiple of it, so that another order of addition always passes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from .closeness import is_inexact, largest_gap, pairs, spread

MULTIPLE = 4
MULTIPLE_OF_PURE_NOISE = 32  # Where the exact answer is itself within the error, as for the mean of a norm.
WIDER = {  # float8 is left out: rounding to it is a step of the computation, and no error.
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float)


class Float64(TorchFunctionMode):
    """Runs every operation in float64. Each narrower tensor gets a wide twin, which takes its writes."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # Holding the original keeps its id.

    def widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return WIDER.get(value, value)
        if not isinstance(value, torch.Tensor):
            return value
        with torch._C.DisableTorchFunction():
            if value.dtype in WIDER and id(value) not in self._twins:
                twin = value.detach().to(WIDER[value.dtype]).requires_grad_(value.requires_grad)
                self._twins[id(value)] = value, twin
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.widened, (args, kwargs or {}))
        return (torch.Tensor.double if func in CASTS else func)(*args, **kwargs)


def in_float64(compute: Callable[[], Any]) -> Any:
    """The result of `compute`, or None if it draws random numbers, fails in float64, or does not fit."""
    before = generator_states()
    try:
        with Float64() as mode:
            exact = tree_map_only(torch.Tensor, mode.widened, compute())
    except Exception:  # noqa: BLE001 - a user's code may raise anything
        return None
    return exact if generator_states() == before else None


def generator_states() -> bytes:
    on_gpu = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
    return torch.cat([torch.get_rng_state(), *on_gpu]).numpy().tobytes()


def allowances(expected: Any, exact: Any) -> dict[str, float]:
    """For each place in the reference's output, how far from it a kernel may be by rounding alone."""
    found = {}
    for place, precise, wanted in _comparable(exact, expected):
        error = largest_gap(wanted, precise)
        is_noise = spread(precise) < MULTIPLE * error
        found[place] = error * (MULTIPLE_OF_PURE_NOISE if is_noise else MULTIPLE)
    return found


def less_exact_side(output: Any, expected: Any, exact: Any) -> str:
    """A sentence to add to a refusal, about the place where the program is furthest from the reference."""
    outputs = {place: got for place, got, _ in _comparable(output, expected)}
    found = [
        (largest_gap(got, wanted), largest_gap(wanted, precise), largest_gap(got, precise))
        for place, precise, wanted in _comparable(exact, expected)
        if (got := outputs.get(place)) is not None
        and bool((got.double().isnan() <= wanted.double().isnan()).all())
    ]
    gap, theirs, ours = max(found, default=(0, 0, 0))
    if not gap:
        return ""
    errors = f"Against float64, the reference is off by up to {theirs:.3g} and this program by {ours:.3g}"
    if ours > theirs and f"{ours:.3g}" == f"{theirs:.3g}":
        return f"\n{errors}: neither side is the less exact."
    if ours <= theirs:
        return (
            f"\n{errors}: the reference is the less exact side. The check is against it, so round as it does."
        )
    return f"\n{errors}: this program is the less exact side."


def _comparable(value: Any, expected: Any) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    try:
        return [
            (place, leaf, wanted)
            for place, leaf, wanted in pairs(value, expected)
            if is_inexact(leaf) and is_inexact(wanted) and leaf.shape == wanted.shape
        ]
    except (LookupError, TypeError, ValueError):  # It is None, or has another structure.
        return []
