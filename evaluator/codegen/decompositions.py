"""Expresses an operator in simpler ones. PyTorch can do that for most, and the others are here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table

from .graph import Unsupported

aten = torch.ops.aten


def _extremum(
    reduce: Callable[..., torch.Tensor], x: torch.Tensor, dim: int, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """With the first index at which it stands. Indices that nothing uses are never computed."""
    best, size = reduce(x, dim, keepdim=True), x.shape[dim]
    places = torch.arange(size, dtype=torch.int32).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))
    first = torch.where((x == best) | (x != x), places, size).amin(dim, keepdim).long()
    return best if keepdim else best.squeeze(dim), first


def _place(
    reduce: Callable[..., torch.Tensor], x: torch.Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    return NotImplemented if dim is None else _extremum(reduce, x, dim, keepdim)[1]


def _group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: int,
    channels: int,
    inner: int,
    groups: int,
    eps: float,
) -> Any:
    """PyTorch's form for a CPU scales before it subtracts the mean, which loses digits if that is large."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out, *statistics = decomposition_table[aten.native_group_norm.default](
        wide, None, None, batch, channels, inner, groups, eps
    )
    by_channel = -1, *[1] * (x.dim() - 2)
    out = out if weight is None else out * weight.view(by_channel)
    out = out if bias is None else out + bias.view(by_channel)
    return tuple(each.to(x.dtype) for each in (out, *statistics))


PREFERRED: dict[Any, Callable[..., Any]] = {
    # Its composite form counts as writing into the running statistics, even in evaluation mode.
    aten.native_batch_norm.default: decomposition_table[aten.native_batch_norm.default],
    aten.native_group_norm.default: _group_norm,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.max.dim: partial(_extremum, torch.amax),
    aten.min.dim: partial(_extremum, torch.amin),
    aten.argmax.default: partial(_place, torch.amax),
    aten.argmin.default: partial(_place, torch.amin),
}


def decompose(func: Any, args: Any, kwargs: Any) -> Any:
    """A composite operator is taken apart as in eager mode, before PyTorch's table is tried."""
    for decomposition in filter(None, (PREFERRED.get(func), func.decompose, decomposition_table.get(func))):
        if (result := decomposition(*args, **kwargs)) is not NotImplemented:
            return result
    raise Unsupported(f"it calls {func}")
