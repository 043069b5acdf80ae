"""Where a result is wrong, and how. That often points at the fault: a tail, a missing store or a scale."""

import torch

SAMPLE = 1 << 16
FEWEST = 4  # Wrong elements that can show a pattern.
SAME_RATIO = 0.02  # The spread, as a share of the ratio, that rounding can explain.


def where(far: torch.Tensor) -> str | None:
    """`far` has the result's shape, and marks the wrong elements."""
    if far.count_nonzero() < FEWEST:
        return None
    spans = []
    for axis, size in enumerate(far.shape):
        others = [other for other in range(far.dim()) if other != axis]
        hit = (far.any(others) if others else far).view(torch.uint8)
        first, last = int(hit.argmax()), size - 1 - int(hit.flip(0).argmax())
        if last - first + 1 <= size / 2:  # Scattered errors miss the ends of an axis by chance.
            span = f"index {first}" if first == last else f"indices {first} to {last}"
            spans.append(f"{span} of dimension {axis}" + ", its tail" * (last == size - 1))
    return f"they all lie at {', and at '.join(spans)}" if spans else None


def how(got: torch.Tensor, wanted: torch.Tensor) -> str | None:
    """Given the wrong elements alone. No value is quoted, since it could be one of the user's weights."""
    if len(got) < FEWEST or got.is_complex():
        return None
    if got.isnan().all():
        return "they are all NaN, as where nothing was written"
    if not got.any():
        return "they are all zero"
    step = max(1, len(got) // SAMPLE)
    ratios = got[::step].double() / wanted[::step].double()
    ratio = float(ratios.median())
    if ratios.isfinite().all() and (ratios - ratio).abs().max() < SAME_RATIO * min(
        abs(ratio), 5 * abs(ratio - 1)
    ):
        return f"they are all about {ratio:.4g} times what they should be"
    return None
