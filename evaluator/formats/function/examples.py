"""From example calls to the same description of tensors and dimensions that `--args` and `--dim` give."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...protocol import Json, UsageError
from . import loading, values
from .arguments import Described
from .calls import Call, Signature
from .modules import tensors_of
from .portable import Size, has_layout, with_tensors
from .sizes import MAX_TIMED, Sizes


def calls(examples: Any, signature: Signature) -> list[Call]:
    """An example is a tuple of arguments, a dict of keywords, or `(args, kwargs)`. A tensor alone will do."""
    if not (isinstance(examples, list | tuple) and examples):
        raise UsageError(
            "examples is a list with a tuple of arguments for each call, such as [(a, b), (c, d)]."
        )

    def is_keywords(value: Any, after: int = 0) -> bool:
        parameters = signature.parameters
        if type(value) is not dict:
            return False
        named = value.keys() & {each.name for each in parameters[after:]}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return named == value.keys() or (takes_any and (bool(named) or after >= len(parameters) - 1))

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
    if not signature.takes(*found[0]) and isinstance(examples[0], torch.Tensor):  # One call, as (a, b).
        found = [(examples, {})]
    return [signature.bind(*each, f"example {number}") for number, each in enumerate(found, 1)]


def try_calls(target: Any, name: str, calls: list[Call]) -> None:
    """On copies, so that code which works in place changes nothing of the user's."""
    for number, call in enumerate(calls, 1):
        args, kwargs = tree_map_only(torch.Tensor, _copy, (call.args, call.kwargs))
        function = target
        if isinstance(target, torch.nn.Module):
            function = with_tensors(target, tree_map_only(torch.Tensor, _copy, tensors_of(target))).forward
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                function(*args, **kwargs)
        except Exception as error:  # noqa: BLE001 - the user's code may raise anything
            raise UsageError(
                f"{name} fails on example {number}: {loading.explain(error)}. Fix the code or the example."
            ) from None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor.detach())


def describe(calls: list[Call]) -> tuple[list[Described], Json, list[Sizes]]:
    """A description of each tensor argument, the dimensions that vary, and the sizes to time."""
    for number, call in enumerate(calls, 1):
        if call.tree != calls[0].tree:
            differing = [
                name for name, value in call.scalars.items() if calls[0].scalars.get(name, ...) != value
            ]
            raise UsageError(
                f"Example {number} differs from the first in {', '.join(differing) or 'its structure'}, and "
                "only tensors may differ. Pass what varies as a tensor, or optimize each kind of call apart."
            )
    names = list(calls[0].tensors)
    columns = [[call.tensors[name] for call in calls] for name in names]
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
    layout = values.layout_of(max(column, key=torch.Tensor.numel))
    if not all(has_layout(each, layout) for each in column):
        raise UsageError(
            f"The examples differ in the strides of {name}. Give them one layout, as .contiguous() does."
        )
    return layout
