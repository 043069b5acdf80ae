"""From example calls to the same description of tensors and dimensions that `--args` and `--dim` give."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from ...protocol import Json, UsageError
from . import values
from .arguments import Described
from .portable import Size, has_layout
from .sizes import MAX_TIMED, Sizes


def calls(examples: Any, signature: inspect.Signature) -> list[tuple[Sequence[Any], Json]]:
    """An example is a tuple of arguments, a dict of keywords, or `(args, kwargs)`. A tensor alone will do."""
    if not (isinstance(examples, list | tuple) and examples):
        raise UsageError(
            "examples is a list with a tuple of arguments for each call, such as [(a, b), (c, d)]."
        )

    def is_keywords(value: Any, after: int = 0) -> bool:
        parameters = list(signature.parameters.values())
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters) and after >= len(parameters) - 1
        return type(value) is dict and (
            takes_any or value.keys() <= {each.name for each in parameters[after:]}
        )

    found: list[tuple[Sequence[Any], Json]] = []
    for example in examples:
        match example:
            case dict() if is_keywords(example):
                found.append(((), example))
            case [tuple() | list() as args, keywords] if is_keywords(keywords, len(args)):
                found.append((args, keywords))
            case [*args, keywords] if is_keywords(keywords, len(args)) and keywords:
                found.append((args, keywords))
            case _:
                found.append((example if isinstance(example, tuple | list) else (example,), {}))
    return found


def describe(
    names: list[str], columns: list[list[torch.Tensor]]
) -> tuple[list[Described], Json, list[Sizes]]:
    """`columns` has each tensor argument's examples. Returns descriptions, dims and timed sizes."""
    for name, column in zip(names, columns, strict=True):
        if len({(each.dtype, each.dim()) for each in column}) > 1:
            raise UsageError(
                f"The examples differ in the dtype or the rank of {name}. Optimize each kind apart."
            )
        if any(
            each.layout != torch.strided or each.is_nested or each.is_meta or not each.numel()
            for each in column
        ):
            raise UsageError(
                f"The example of {name} is empty, sparse, nested or meta. Give a dense one with values."
            )
    histories = [
        history for column in columns for history in zip(*(each.shape for each in column), strict=True)
    ]
    dims: dict[str, tuple[int, ...]] = {}
    for history in sorted(dict.fromkeys(histories), key=sum):
        if len(set(history)) > 1 and not _size(history, dims):
            dims[f"D{len(dims)}"] = history
    any_grad = any(each.requires_grad for column in columns for each in column)
    described = [
        Described(
            str(column[0].dtype).removeprefix("torch."),
            [
                _size(history, dims) or history[0]
                for history in zip(*(each.shape for each in column), strict=True)
            ],
            _values(column, dims),
            _layout(name, column),
            needs_grad=not any_grad or any(each.requires_grad for each in column),
        )
        for name, column in zip(names, columns, strict=True)
    ]
    timed = [
        dict(zip(dims, sizes, strict=True)) for sizes in sorted(set(zip(*dims.values(), strict=True)))
    ] or [{}]
    if len(timed) > MAX_TIMED:
        raise UsageError(f"The examples have {len(timed)} shapes, and the limit is {MAX_TIMED}. Give fewer.")
    return described, {name: {"range": [min(sizes), max(sizes)]} for name, sizes in dims.items()}, timed


def _size(history: Sequence[int], dims: dict[str, tuple[int, ...]]) -> Size | None:
    """The dimension that these sizes follow: the same, a small multiple of it, or one more."""
    for factor, offset in ((1, 0), (1, 1), (2, 0), (3, 0), (4, 0)):
        for name, sizes in dims.items():
            if all(size * factor + offset == seen for size, seen in zip(sizes, history, strict=True)):
                return [name, factor, offset]
    return None


def _values(column: list[torch.Tensor], dims: dict[str, tuple[int, ...]]) -> Json:
    """Indices whose largest value grows with a dimension stay below that dimension."""
    summary = values.summarise(column)
    for name, sizes in dims.items() if "below" in summary else ():
        for offset in (0, 1):
            fits = all(int(each.max()) < size + offset for each, size in zip(column, sizes, strict=True))
            if fits and summary["below"] > min(sizes) + offset:
                return summary | {"below": [name, 1, offset], "low": min(summary["low"], 0)}
    return summary


def _layout(name: str, column: list[torch.Tensor]) -> list[Any] | None:
    if all(each.is_contiguous() for each in column):
        return None
    layout = layout_of(max(column, key=torch.Tensor.numel))
    if not all(has_layout(each, layout) for each in column):
        raise UsageError(
            f"The examples differ in the strides of {name}. Give them one layout, as .contiguous() does."
        )
    return layout


def layout_of(tensor: torch.Tensor) -> list[Any]:
    """What `portable.strides_for` takes to give these strides."""
    layout, extent = list[Any](), 1
    for axis in sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis)):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        layout.append([axis, 0 if size == 1 else stride - extent if stride else None])
        extent = stride * size if stride and size > 1 else extent
    return layout
