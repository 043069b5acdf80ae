"""Summarises the values of example tensors, and draws fresh ones like them. No example is kept."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...protocol import Json
from .portable import shape_at, strides_for

SAMPLE = 1 << 18
QUANTILES = 129
FEW = 4  # A large tensor with no more distinct values than this is a mask, or holds labels.
MIN_SPECIAL_SHARE = 0.05  # So that a small draw is likely to have one too.


def summarise(examples: Sequence[torch.Tensor]) -> Json:
    steps = [max(1, each.numel() // SAMPLE) | 1 for each in examples]
    flats = [each.detach().reshape(-1).cpu() for each in examples]
    if flats[0].dtype == torch.bool:
        return {"share_true": min(max(float(torch.cat(flats).float().mean()), 0.1), 0.9)}
    if flats[0].is_complex():
        return {}
    if flats[0].is_floating_point():
        return _floats(torch.cat([flat[::step].double() for flat, step in zip(flats, steps, strict=True)]))
    summary = _integers(torch.cat(flats).long())
    if all(each.dim() == 1 and len(each) > 2 and bool((each[1:] >= each[:-1]).all()) for each in examples):
        summary["sorted"] = True
    elif all(each.dim() == 1 and len(each) > 16 and len(each.unique()) == len(each) for each in examples):
        summary["distinct"] = True
    return summary


def layout_of(tensor: torch.Tensor) -> list[Any]:
    """What `portable.strides_for` takes to give these strides."""
    layout, extent = list[Any](), 1
    for axis in sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis)):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        layout.append([axis, 0 if size == 1 else stride - extent if stride else None])
        extent = stride * size if stride and size > 1 else extent
    return layout


def _floats(values: torch.Tensor) -> Json:
    distinct = values[~values.isnan()].unique()
    if 1 < len(distinct) <= FEW and len(values) > 4 * FEW:
        return {"choices": [repr(float(each)) for each in distinct]}
    shares = {name: float((values == float(name)).double().mean()) for name in ("-inf", "inf", "0")}
    specials = [
        [name, min(max(share, MIN_SPECIAL_SHARE), 0.5)]
        for name, share in shares.items()
        if share > (name == "0") / 100
    ]
    ordinary = values[values.isfinite() & (values != 0)].sort().values
    if len(ordinary.unique()) < 2:  # A kernel must not rely on a constant example.
        centre = float(ordinary[0]) if len(ordinary) else 0.0
        return {"quantiles": sorted([centre / 2, centre])} if centre else {}
    picks = torch.linspace(0, len(ordinary) - 1, min(QUANTILES, len(ordinary))).round().long()
    return {"quantiles": ordinary[picks].tolist(), "specials": specials}


def _integers(values: torch.Tensor) -> Json:
    """One or two negative values among others that are not, such as -100 for a label, are special."""
    negative = values[values < 0].unique()
    is_special = len(negative) <= 2 and bool((values >= 0).any())
    ordinary = values[values >= 0] if is_special else values
    shares = [(int(n), float((values == n).double().mean())) for n in (negative if is_special else ())]
    specials = [[n, min(max(share, MIN_SPECIAL_SHARE), 0.5)] for n, share in shares]
    is_constant = ordinary.min() == ordinary.max()  # Such as a position. A kernel must not rely on it.
    return {
        "low": min(int(ordinary.min()), 1) if is_constant else int(ordinary.min()),
        "below": min(int(ordinary.max()) + 1, 2**63 - 1),
        "specials": specials,
    }


def draw(spec: Json, sizes: Mapping[str, int], generator: torch.Generator, scale: float = 1) -> torch.Tensor:
    """A tensor with the spec's dtype, shape, strides and kind of values. `scale` applies to floats."""
    shape, summary, dtype = shape_at(spec["shape"], sizes), spec["values"], getattr(torch, spec["dtype"])
    strides, device = strides_for(shape, spec["layout"]), generator.device
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))

    def uniform() -> torch.Tensor:
        return torch.rand(count, generator=generator, device=device)

    def integers(low: int, below: int) -> torch.Tensor:
        return torch.randint(low, below, (count,), generator=generator, device=device)

    flat: torch.Tensor
    if dtype == torch.bool:
        flat = uniform() < summary.get("share_true", 0.5)
    elif "below" in summary:
        low, (below,) = summary["low"], shape_at([summary["below"]], sizes)
        low = min(low, below - 1)
        flat = integers(low, below)
        if summary.get("distinct") and count <= below - low <= 1 << 26:
            flat = low + torch.randperm(below - low, generator=generator, device=device)[:count]
        elif count > 2:  # The ends of a range are where kernels go wrong.
            flat[0], flat[-1] = low, below - 1
        flat = flat.sort().values if summary.get("sorted") else flat
    elif "choices" in summary:
        flat = torch.tensor([float(each) for each in summary["choices"]], device=device)[
            integers(0, len(summary["choices"]))
        ]
    elif "quantiles" in summary:
        knots = torch.tensor(
            summary["quantiles"], device=device, dtype=torch.promote_types(torch.float32, _wide(dtype))
        )
        knot = integers(0, len(knots) - 1)
        flat = torch.lerp(knots[knot], knots[knot + 1], uniform().to(knots.dtype)) * scale
    else:
        flat = torch.randn(count, generator=generator, device=device, dtype=_wide(dtype)).mul_(scale)
    for value, share in summary.get("specials", ()):
        flat.masked_fill_(uniform() < share, float(value) if isinstance(value, str) else value)
    return flat.to(dtype).as_strided(shape, strides)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.itemsize > 4 else torch.float32


def vary(weight: torch.Tensor, spec: Json, generator: torch.Generator, how: str | None) -> torch.Tensor:
    """A module's tensor for one call, with its own strides. `how` names a larger change than the usual."""
    shape, device = weight.shape, generator.device
    if weight.is_floating_point():
        weight = _perturbed(weight, spec["is_parameter"], generator)
        if how == "with other signs" and spec["is_parameter"]:
            weight *= torch.where(torch.rand(shape, generator=generator, device=device) < 0.3, -1, 1)
    if how == "shuffled":
        order = torch.randperm(weight.numel(), generator=generator, device=device)
        weight = weight.reshape(-1)[order].reshape(shape)
    strides = strides_for(shape, spec["layout"])
    varied = torch.empty_strided(shape, strides, dtype=getattr(torch, spec["dtype"]), device=device)
    unrepeated = tuple(slice(None if stride else 1) for stride in strides)
    varied[unrepeated] = weight[unrepeated].to(varied.dtype)
    return varied


def _perturbed(weight: torch.Tensor, is_parameter: bool, generator: torch.Generator) -> torch.Tensor:
    """Each element changes by up to 25%. Zeros take values too, except those of a mask."""
    old = weight.to(_wide(weight.dtype))
    noise = torch.rand(old.shape, generator=generator, device=old.device) - 0.5
    new = old * (1 + noise / 2)
    if is_parameter or not old.any():
        typical = float(old.abs().mean()) if old.any() else 0.5
        new = torch.where(old == 0, noise * (typical if math.isfinite(typical) else 0.5), new)
    limit = torch.finfo(weight.dtype).max  # A mask may hold the dtype's lowest value.
    return torch.where(old.isfinite(), new.clamp(-limit, limit), old)


def scale(spec: Json, how: str | None) -> float:
    """What a variant multiplies an input by. An `eps` shows in 16 bits only if inputs are very small."""
    if how == "scaled down":
        return 0.002 if spec["dtype"] in ("bfloat16", "float16") else 0.01
    if how == "zero":
        low, high = (spec["values"].get("quantiles", [-1, 1])[end] for end in (0, -1))
        return 0 if low < 0 < high else 1
    return 8 if how == "scaled up" else 1


def in_words(spec: Json, for_the_owner: bool = False) -> str:
    """What a kernel may assume of the values. Numbers from examples are only `for_the_owner` of those."""
    summary, special = spec["values"], [str(value) for value, _ in spec["values"].get("specials", ())]
    shows_numbers = for_the_owner or summary.get("stated")
    if spec["dtype"] == "bool":
        return "any booleans"
    if "below" in summary:
        order = "".join(f"{word} " for word in ("sorted", "distinct") if summary.get(word))
        if shows_numbers:
            span = f"{order}integers from {summary['low']} to below {size_in_words(summary['below'])}"
            return span + "".join(f", or {value}" for value in special)
        sign = "non-negative " * (summary["low"] >= 0)
        return f"{order}{sign}integers" + ", among which are special negative values" * bool(special)
    if "choices" in summary:
        return (
            f"only {', '.join(summary['choices'])}"
            if shows_numbers
            else "a few distinct values, as in a mask"
        )
    low, high = (summary.get("quantiles", [-4, 4])[end] for end in (0, -1))
    span = (
        f"floats from about {low:.1g} to {high:.1g}"
        if for_the_owner
        else "signed floats"
        if low < 0
        else "positive floats"
    )
    return span + "".join(f", or {value}" for value in special)


def size_in_words(size: int | Sequence[object]) -> str:
    if isinstance(size, int):
        return str(size)
    name, factor, offset = size
    return f"{factor}*" * (factor != 1) + str(name) + f"{offset:+}" * (offset != 0)
