"""Runs a definition's solution at the workloads that it was verified for. An export holds a copy."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..evaluator.formats.function.portable import unflatten
from ..evaluator.formats.sol_execbench.results import as_outputs
from .op_guards import Guards, Module, Tensors, flags_set_to, is_on_side_stream, matmul_flags
from .op_runtime import FastOp


class DefaultStreamGuards(Guards):
    """A solution may keep scratch memory between calls, so the judge tries it on one stream only."""

    def key(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if self._is_elsewhere() else super().key(module, args, kwargs)

    def of_values(self, module: Module, tensors: Tensors) -> str | None:
        if self._is_elsewhere():
            return "the call is on a side stream, or is being captured in a CUDA graph"
        return super().of_values(module, tensors)

    def _is_elsewhere(self) -> bool:
        return self.verified["device"] != "CPU" and torch.cuda.is_initialized() and is_on_side_stream()


class WorkloadOp(FastOp):
    """For the workloads that have the same scalars."""

    def __init__(self, verified: dict[str, Any], kernel_source: str, original: Callable[..., Any]) -> None:
        super().__init__(verified, kernel_source, original)
        self.guards, self.turn = DefaultStreamGuards(self.verified), threading.RLock()

    def _why_not(self, module: Module, tensors: Tensors, is_compiling: bool) -> str | None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return "an input needs a gradient"
        return super()._why_not(module, tensors, is_compiling)

    def _load(self, device: torch.device) -> str | None:
        with self.turn, flags_set_to(matmul_flags()):
            is_new, reason = device not in self.kernels, super()._load(device)
            if is_new and not reason:
                self.kernels[device] = functools.partial(
                    self._solve, self.kernels[device], matmul_flags(), device
                )
        return reason

    def _solve(self, run: Callable[..., Any], flags: Any, device: torch.device, *inputs: Any) -> Any:
        """What the reference would return. `flags` are those that the solution's file has set."""
        dtypes, buffers = self.verified["output_dtypes"], self.verified["buffers"]
        with self.turn, flags_set_to(flags):
            if buffers:
                shapes = buffers[tuple([each.shape for each in inputs if isinstance(each, torch.Tensor)])]
                outputs = [
                    torch.empty(shape, dtype=getattr(torch, dtype), device=device)
                    for shape, dtype in zip(shapes, dtypes.values(), strict=True)
                ]
                run(*inputs, *outputs)
            else:
                outputs = as_outputs(run(*inputs), dtypes, device)
        if self.verified["result"][0] == "dict":
            return dict(zip(dtypes, outputs, strict=True))
        return unflatten(self.verified["result"], iter(outputs))


def replacement(groups: list[dict[str, Any]], kernel_source: str, original: Callable[..., Any]) -> Any:
    """What stands in for the reference. A call's scalars choose among the groups of workloads."""
    ops = {each["scalars"]: WorkloadOp(each, kernel_source, original) for each in groups}
    first = next(iter(ops.values()))
    if len(ops) == 1:
        return first.function()

    def chosen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> WorkloadOp:
        scalars = tuple([each for each in first._bind(args, kwargs)[0] if isinstance(each, int | float)])
        for known, op in ops.items():  # Under `torch.compile`, a scalar may be a symbol, which has no hash.
            if known == scalars:
                return op
        return first

    def fast(*args: Any, **kwargs: Any) -> Any:
        return chosen(args, kwargs).call(None, 0, args, kwargs)

    def why_original(*args: Any, **kwargs: Any) -> str | None:
        return chosen(args, kwargs).explain(None, args, kwargs)

    functools.update_wrapper(fast, first.function(), updated=())
    vars(fast).update(why_original=why_original, uses_kernel=lambda *a, **k: why_original(*a, **k) is None)
    return fast
