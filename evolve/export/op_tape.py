"""Keeps a kernel's autograd graph between two ops of a compiled step. An export holds a copy of this file."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .op_guards import Tensors

Order = list[int] | None  # A tensor's axes from the outermost in memory, or None if it is contiguous.
NO_SECOND_DERIVATIVE = "This kernel has no second derivative. Call the original where create_graph is on."


class Tape:
    """The graph of one call, on leaves that share their memory with the op's inputs.

    The compiler cannot see this graph, and overwrites any buffer that it thinks is dead. So the graph may
    refer only to those inputs and outputs that the backward op takes too, which `serves` confirms.
    """

    def __init__(
        self, run: Callable[[Tensors], list[torch.Tensor]], tensors: Tensors, needed: Sequence[bool]
    ) -> None:
        keys, include = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with (
            torch.enable_grad(),
            include(keys.AutogradFunctionality, False),  # A dispatch mode turns these two off.
            include(keys.ADInplaceOrView, False),
            _without_outer_hooks(),
        ):
            leaves = [each.detach().requires_grad_(need) for each, need in zip(tensors, needed, strict=True)]
            outputs = run(leaves)
            # The node of a view keeps the graph alive, and not the output's memory.
            self._roots = [each.view_as(each).grad_fn if each.requires_grad else None for each in outputs]
            self._outputs = [each.detach() for each in outputs]
        self._wanted, self._shared = [leaf for leaf in leaves if leaf.requires_grad], leaves

    def hand_over(self, orders: Sequence[Order], saved: Collection[int]) -> list[torch.Tensor]:
        """The outputs, and then a ticket that owns this tape. The backward op takes the `saved` outputs."""
        outputs, self._outputs = fresh(self._outputs, orders, self._shared), []
        ticket = new_ticket(outputs[0])
        for index, output in enumerate(outputs):
            if index in saved:
                self._shared.append(output.detach())
            elif _owners(output) > _owners(ticket):
                outputs[index] = output.clone()
        vars(ticket.untyped_storage())["tape"] = self
        return [*outputs, ticket]

    @staticmethod
    def take(ticket: torch.Tensor) -> "Tape | None":
        """A tape serves once, since the compiler may overwrite a gradient that the kernel has saved."""
        tape: Tape | None = vars(ticket.untyped_storage()).pop("tape", None)
        return tape

    def serves(self, tensors: Tensors) -> bool:
        """A tensor at another address was recomputed or copied, and its first buffer may have been reused."""
        return [each.data_ptr() for each in self._shared] == [each.data_ptr() for each in tensors]

    def gradients(self, cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        edges, given = [], []
        for root, cotangent in zip(self._roots, cotangents, strict=True):
            if root is not None and cotangent is not None:
                edges.append(GradientEdge(root, 0))
                given.append(aligned(cotangent))
        found: Sequence[torch.Tensor | None] = [None] * len(self._wanted)
        if edges:  # This is `torch.autograd.grad`, without the checks that the engine makes again.
            found = torch.autograd.graph._engine_run_backward(
                tuple(edges),
                tuple(given),
                keep_graph=False,
                create_graph=False,
                inputs=tuple(self._wanted),
                allow_unreachable=True,
                accumulate_grad=False,
            )
        pairs = zip(found, self._wanted, strict=True)
        return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]


def new_ticket(like: torch.Tensor) -> torch.Tensor:
    """Its contents mean nothing. It is a tensor so that autograd and the compiler manage its lifetime."""
    return like.new_empty(1, dtype=torch.uint8)


def _owners(tensor: torch.Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def _without_outer_hooks() -> Any:
    """Those of checkpointing and offloading act on the ticket. If they drop it, the whole tape goes."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False):
        return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    return contextlib.nullcontext()


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def empty_in_order(like: torch.Tensor, order: Order) -> torch.Tensor:
    if order is None or len(order) != like.dim():
        return like.new_empty(like.shape)
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def fresh(results: Tensors, orders: Sequence[Order], others: Tensors) -> list[torch.Tensor]:
    """An op's outputs must have the strides that it declared, and share memory with nothing."""
    taken, found = {each.untyped_storage().data_ptr() for each in others}, []
    for result, order in zip(results, orders, strict=True):
        in_order = result if order is None or len(order) != result.dim() else result.permute(order)
        address = result.untyped_storage().data_ptr()
        if in_order.is_contiguous() and not result.storage_offset() and address not in taken:
            found.append(result.detach())
            taken.add(address)
        else:
            found.append(empty_in_order(result, order).copy_(result.detach()))
    return found
