"""Compares two tensors of one shape, a piece at a time, so that a large one needs little more memory."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import error_pattern

PIECE = 1 << 26
MOST_DIAGNOSED = 4 * PIECE  # Elements. The pattern of a larger tensor's errors would take too much memory.
FP8_FLIPS = 0.01  # The share of elements that may round to the neighbouring value, since one step is 12%.


def tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def copied(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def pairs(output: Any, expected: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The leaves of two values of one structure, each with its place, such as `[1]['top']`."""
    if isinstance(expected, dict | tuple | list):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from pairs(output[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, float):
        yield place, torch.as_tensor(output, dtype=torch.float64), torch.tensor(expected, dtype=torch.float64)
    else:
        yield place, output, expected


def pieces(*same_shape: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Matching pieces of each tensor. Floats are at least float32, since few operations take float8."""
    for parts in zip(*(tensor.detach().reshape(-1).split(PIECE) for tensor in same_shape), strict=True):
        yield [part.float() if part.is_floating_point() and part.itemsize < 4 else part for part in parts]


def difference(
    output: Any, expected: Any, rtol: float = 0, atol: float = 0, finite_only: bool = False
) -> str | None:
    """Describe the errors above `atol + rtol * |expected|`, if there are any. Integers must be equal.

    A NaN matches only a NaN. With `finite_only`, anything passes where `expected` is NaN or infinite.
    """
    if not isinstance(expected, torch.Tensor):
        return None if output == expected else f"returned {output!r:.60}, expected {expected!r:.60}"
    wrong, first, inexact = 0, None, is_inexact(expected)
    marked: list[tuple[int, torch.Tensor]] = []
    for number, (got, wanted) in enumerate(pieces(output, expected)):
        if torch.equal(got, wanted):
            continue
        far = ~torch.isclose(got, wanted, rtol, atol, equal_nan=True) if inexact else got != wanted
        if inexact and finite_only:
            far &= wanted.isfinite()
        if (
            inexact
            and rtol
            and expected.itemsize == 1
            and far.count_nonzero() <= math.ceil(FP8_FLIPS * len(far))
        ):
            limits = torch.finfo(expected.dtype)
            far &= ~torch.isclose(got, wanted, limits.eps, limits.eps * limits.tiny)
        if far.any():
            wrong += int(far.count_nonzero())
            at = int(far.view(torch.uint8).argmax())
            first = first or (number * PIECE + at, got[at].item(), wanted[at].item())
            marked += [(number, far)] * (expected.numel() <= MOST_DIAGNOSED)
    if first is None:
        return None
    index = [int(i) for i in torch.unravel_index(torch.tensor(first[0]), expected.shape or (1,))]
    is_bound, digits = inexact and (rtol or atol), ".9g" if inexact else ""
    tolerance = f"by more than {atol:.3g} + {rtol:.3g} * |expected|" if is_bound else "from the reference"
    return (
        f"{wrong:,} of {expected.numel():,} elements differ {tolerance}; "
        f"the first, at {index}, is {first[1]:{digits}} and should be {first[2]:{digits}}"
    ) + pattern(output, expected, dict(marked))


def pattern(output: torch.Tensor, expected: torch.Tensor, marked: dict[int, torch.Tensor]) -> str:
    """`marked` has, for each piece with errors, which of its elements are wrong."""
    if not marked:
        return ""
    far, kinds = torch.zeros(expected.numel(), dtype=torch.bool, device=expected.device), set[str | None]()
    for number, (got, wanted) in enumerate(pieces(output, expected)):
        if (part := marked.get(number)) is not None:
            far[number * PIECE :][: len(part)] = part
            kinds.add(error_pattern.how(got[part], wanted[part]))
    found = [error_pattern.where(far.view(expected.shape)), kinds.pop() if len(kinds) == 1 else None]
    return "".join(f" ({text})" for text in ["; ".join(filter(None, found))] if text)


def largest_gap(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest finite difference between their elements."""
    gaps = ((x - y).abs().nan_to_num_(0, 0, 0) for x, y in pieces(a, b) if len(x))
    return max((float(gap.max()) for gap in gaps), default=0.0)


def spread(tensor: torch.Tensor) -> float:
    """The standard deviation of its finite elements, or their magnitude if they are all one number."""
    values = tensor.detach().float() if tensor.itemsize < 4 else tensor.detach()
    if values.numel() and not math.isfinite(deviation := float(values.std(correction=0))):
        values = values[values.isfinite()].to(torch.promote_types(values.dtype, torch.float64))
        deviation = float(values.std(correction=0)) if values.numel() else 0.0
    return (deviation or float(values[(0,) * values.dim()].abs())) if values.numel() else 0.0
