"""What a step computes: its loss, its gradients and its model's outputs, in a form that is small to keep."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from ..evaluator.closeness import is_inexact
from .step import Step

BUCKETS = 251  # A prime, so that the rows of a matrix do not line up in them.
PIECE = BUCKETS << 14


def record(step: Step, roots: Sequence[torch.nn.Module]) -> dict[str, list[float]]:
    """A sketch of each value, by its name. Hooks see the gradients before an optimizer clears them."""
    sketches, outputs = dict[str, torch.Tensor](), dict[str, list[torch.Tensor]]()

    def add(name: str, tensor: torch.Tensor) -> None:
        sketches[name] = sketch(tensor) + sketches.get(name, 0)  # Over micro-batches, for one.

    def add_each(name: str, found: list[torch.Tensor]) -> None:
        for index, tensor in enumerate(found):
            add(f"{name}[{index}]" if len(found) > 1 else name, tensor)

    def keep_output(name: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        """Only the first call's. In text generation, a rounding may change every later token."""
        if name not in outputs:
            outputs[name] = [each.detach() for each in tree_leaves(output) if is_inexact(each)]
            if not torch.compiler.is_compiling():
                add_each(name, outputs[name])
                outputs[name] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        for each in tree_leaves(tensors):
            if is_inexact(each) and each.numel() == 1:
                add("the loss", each)
        real_backward(tensors, *args, **kwargs)

    real_backward = torch.autograd.backward
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(torch.autograd, "backward", backward))
        # The same seed gives another mask if a tensor's strides, or a compiled graph, are different.
        undo.enter_context(mock.patch.object(torch.nn.functional, "dropout", _no_dropout))
        undo.callback(torch.compiler.reset)  # So that no later step runs with these changes compiled in.
        for label, root in _labelled(roots):
            undo.enter_context(
                root.register_forward_hook(functools.partial(keep_output, f"the output of {label}"))
            )
            for name, parameter in root.named_parameters(prefix=label):
                if parameter.requires_grad:
                    undo.enter_context(
                        parameter.register_hook(functools.partial(add, f"the gradient of {name}"))
                    )
        result = step()
    if "the loss" not in sketches:
        leaves = (torch.tensor(each) if isinstance(each, float) else each for each in tree_leaves(result))
        outputs["the step's result"] = [each for each in leaves if is_inexact(each)]
    for name, found in outputs.items():
        add_each(name, found)
    return {name: each.tolist() for name, each in sketches.items()}


def _no_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    return input


def _labelled(roots: Sequence[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    names = [type(root).__name__ for root in roots]
    for index, (name, root) in enumerate(zip(names, roots, strict=True)):
        yield (f"{name}[{names[:index].count(name)}]" if names.count(name) > 1 else name), root


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of its elements under fixed random signs, which keep the distance between two tensors.

    A small tensor stays as it is. One more number follows: how many elements are not finite.
    """
    tensor = tensor.detach().to_dense()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    generator, width = torch.Generator().manual_seed(0), max(1, min(BUCKETS, len(flat)))
    total = torch.zeros(width + 1, dtype=torch.float64, device=flat.device)
    for piece in map(torch.Tensor.double, flat.split(PIECE)):
        rows = torch.nn.functional.pad(piece.nan_to_num(0, 0, 0), (0, -len(piece) % width)).view(-1, width)
        signs = 2 * torch.randint(2, (len(rows), 1), generator=generator, device="cpu") - 1
        total[:-1] += (rows * (signs.to(rows.device) if len(flat) > width else 1)).sum(0)
        total[-1] += len(piece) - piece.isfinite().sum()
    return total


def joined(sketches: Iterable[list[float]]) -> list[float]:
    """A sketch of several tensors as one, which leaves out what is not finite."""
    return [*(total for each in sketches for total in each[:-1]), 0]


def distance(ours: list[float] | None, theirs: list[float] | None) -> float:
    """Between two sketches, as a share of the second one's norm."""
    if not (ours and theirs) or len(ours) != len(theirs) or ours[-1] != theirs[-1]:
        return math.inf
    gap, norm = math.dist(ours, theirs), math.hypot(*theirs[:-1])
    return gap / norm if norm else math.inf if gap else 0.0
