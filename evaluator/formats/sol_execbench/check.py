"""The workload's tolerance, as its project applies it, and one more bound on what that would let through."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ...closeness import MOST_DIAGNOSED, pattern, pieces, spread
from .workloads import Tolerance

FAR = 0.25  # Of an element's magnitude plus the output's standard deviation.
Test = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # From errors and magnitudes to which are wrong.


@dataclass(frozen=True)
class Bounds:
    tolerance: Tolerance
    is_sum: bool  # SOL-ExecBench adds the absolute and the relative bound. FlashInfer-Bench takes the larger.
    share: float  # Of the elements, that must be within them.
    allows_outliers: bool  # Whether the others may be far off.


def mismatch(
    got: torch.Tensor, wanted: torch.Tensor, bounds: Bounds, noise: Callable[[], float]
) -> str | None:
    """`noise` gives the error that rounding alone can cause. It is slow, and so is called only if needed."""
    if not wanted.numel():
        return None
    tolerance, is_float = bounds.tolerance, wanted.is_floating_point()
    atol, rtol = tolerance.max_atol, tolerance.max_rtol * is_float  # An index near the right one is wrong.
    allowed = math.floor((1 - bounds.share) * wanted.numel() + 1e-9)

    def beyond(test: Test, limit: int, words: str) -> str | None:
        return _count(got, wanted, test, limit, words, tolerance.allow_negative_inf)

    def outside(error: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
        return error > (atol + rtol * size if bounds.is_sum else (rtol * size).clamp_(min=atol))

    def far_off(least: float) -> str | None:
        limit = allowed if bounds.allows_outliers or wanted.itemsize == 1 else 0
        words = f"are far off, by more than {least:.3g} + {FAR} * |expected|"
        return beyond(lambda error, size: error > least + FAR * size, limit, words)

    bound = (
        f"{atol:.3g} + {rtol:.3g} * |expected|"
        if bounds.is_sum
        else f"both {atol:.3g} and {rtol:.3g} * |expected|"
    )
    cap = tolerance.max_error_cap
    problem = (
        beyond(lambda error, _: ~error.isfinite(), 0, "are not finite, here or in the reference")
        or beyond(outside, allowed, f"differ by more than {bound}")
        or (
            cap is not None
            and beyond(lambda error, _: error > cap, 0, f"differ by more than the cap of {cap:.3g}")
        )
    )
    if problem:
        return problem
    if not any(piece.any() for (piece,) in pieces(got)) and any(piece.any() for (piece,) in pieces(wanted)):
        return "every element is zero"
    least = FAR * spread(wanted if is_float else wanted.float())
    return far_off(least) and far_off(max(least, noise()))


def _count(
    got: torch.Tensor, wanted: torch.Tensor, test: Test, limit: int, words: str, allows_negative_inf: bool
) -> str | None:
    wrong, first, start, marked = 0, "", 0, dict[int, torch.Tensor]()
    for number, parts in enumerate(pieces(got, wanted)):
        ours, theirs = (part if part.is_floating_point() else part.double() for part in parts)
        error = (ours - theirs).abs_()
        if allows_negative_inf:
            error.masked_fill_(ours.isneginf() & theirs.isneginf(), 0)
        if (found := test(error, theirs.abs())).any():
            wrong, at = wrong + int(found.count_nonzero()), int(found.view(torch.uint8).argmax())
            index = [int(i) for i in torch.unravel_index(torch.tensor(start + at), wanted.shape or (1,))]
            first = (
                first
                or f"the first, at {index}, is {ours[at].item():.9g} and should be {theirs[at].item():.9g}"
            )
            marked |= {number: found} if wanted.numel() <= MOST_DIAGNOSED else {}
        start += len(theirs)
    if wrong <= limit:
        return None
    may = f", and {limit:,} may" if limit else ""
    return f"{wrong:,} of {wanted.numel():,} elements {words}{may}; {first}{pattern(got, wanted, marked)}"
