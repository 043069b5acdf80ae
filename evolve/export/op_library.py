"""Registers a kernel with `torch.library`, for `torch.compile` to take. An export holds a copy of this file.

The public op breaks down into opaque ones: one for a call with no gradients, and a pair for a call with them.
The first of the pair also returns a ticket, through which the second finds the kernel's autograd graph.
"""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .op_guards import Tensors
from .op_tape import NO_SECOND_DERIVATIVE, Tape, empty_in_order, fresh, new_ticket

REVISION = 2  # Change it with the ops' schemas or strides: the compiler's cache knows an op only by its name.
Run = Callable[[Tensors, int, bool], list[torch.Tensor]]  # Takes tensors, a module's handle and `use_kernel`.


class Ops:
    def __init__(self, verified: dict[str, Any], run: Run) -> None:
        self._name, self._run, self._count = verified["name"], run, len(verified["tensors"])
        self._differentiable = [spec[4] for spec in verified["tensors"]]
        self._saved = verified.get("saved_outputs") or []
        self._output_orders = verified.get("output_orders") or [None] * verified["outputs"]
        self._gradient_orders = verified.get("gradient_orders") or [None] * self._count
        name = f"{verified['op']}_{hashlib.sha256(repr((REVISION, verified)).encode()).hexdigest()[:6]}"
        while hasattr(torch.ops.evolve, name):  # The file has been imported before.
            name += "_"
        self._register(name, verified)
        self.public = getattr(torch.ops.evolve, name).default

    def _register(self, name: str, verified: dict[str, Any]) -> None:
        inputs = ", ".join(
            f"Tensor(a{i}!) t{i}" if i in verified["written"] else f"Tensor t{i}" for i in range(self._count)
        )
        outputs = ", ".join(["Tensor"] * verified["outputs"])
        schema = f"({inputs}{', int module' * (verified['module'] is not None)}) -> ({outputs})"
        if mutated := [f"t{index}" for index in verified["written"]]:  # Such an op cannot have a gradient.
            op = torch.library.custom_op(f"evolve::{name}", self._infer, mutates_args=mutated, schema=schema)
            op.register_fake(self._fake_infer)
            return
        self._library = library = torch.library.Library("evolve", "FRAGMENT")

        def opaque(suffix: str, schema: str, real: Any, fake: Any, *tags: torch.Tag) -> Any:
            """`custom_op` would add its checks and an autograd wrapper to each call."""
            library.define(name + suffix + schema, tags=(torch.Tag.needs_exact_strides, *tags))
            library.impl(
                name + suffix,
                torch._compile._disable_dynamo(lambda *a: real(*a)),
                "CompositeExplicitAutograd",
            )
            library.impl(name + suffix, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(f"evolve::{name}{suffix}", fake, lib=library)
            return getattr(torch.ops.evolve, name + suffix).default

        # Inductor's CUDA graphs must know of all the memory that outlives them, and a tape holds some.
        tags = [torch.Tag.cudagraph_unsafe] * any(self._differentiable)
        saved = "".join(f"Tensor? saved{index}, " for index in self._saved)
        cotangents = "".join(f"Tensor? grad{index}, " for index in range(verified["outputs"]))
        forward = f"({inputs}, bool[] needed, int module) -> ({outputs}, Tensor)"
        backward = f"({inputs}, {saved}{cotangents}Tensor? ticket, bool[] needed, int module) -> Tensor[]"
        self.infer = opaque("_inference", schema, self._infer, self._fake_infer)
        self.forward = opaque("_forward", forward, self._forward, self._fake_forward, *tags)
        self.backward = opaque("_backward", backward, self._backward, self._fake_backward, *tags)
        library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        library.impl(name, self._choose, "CompositeImplicitAutograd")

    def _choose(self, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and any(each.requires_grad for each in arguments[: self._count]):
            return _packed(_Differentiable.apply(self, *arguments))
        return self.infer(*arguments)

    def record(self, ctx: Any, arguments: Sequence[Any]) -> Tensors:
        """A kernel without these gradients leaves no tape, so the backward op runs the original."""
        tensors, ctx.handle = arguments[: self._count], sum(arguments[self._count :])
        ctx.needed = list(ctx.needs_input_grad[1 : 1 + self._count])
        if self._has_gradients(ctx.needed):
            *outputs, ticket = self.forward(*tensors, ctx.needed, ctx.handle)
            ctx.save_for_backward(*tensors, *[outputs[index] for index in self._saved], ticket)
        else:
            result = self.infer(*arguments)
            outputs = [result] if isinstance(result, torch.Tensor) else result
            ctx.save_for_backward(*tensors, *[None] * len(self._saved), None)
        return tuple(outputs)

    def _has_gradients(self, needed: Sequence[bool]) -> bool:
        return all(has or not need for has, need in zip(self._differentiable, needed, strict=True))

    def _infer(self, *arguments: Any) -> Any:
        tensors, handle = arguments[: self._count], sum(arguments[self._count :])
        with torch.no_grad():
            return _packed(fresh(self._run(tensors, handle, True), self._output_orders, tensors))

    def _forward(self, *arguments: Any) -> Tensors:
        *tensors, needed, handle = arguments
        tape = Tape(lambda leaves: self._run(leaves, handle, True), tensors, needed)
        return tuple(tape.hand_over(self._output_orders, self._saved))

    def _backward(self, *arguments: Any) -> Tensors:
        *rest, ticket, needed, handle = arguments
        first = self._count + len(self._saved)
        tensors, cotangents = rest[: self._count], rest[first:]
        tape = None if ticket is None else Tape.take(ticket)
        if tape and not tape.serves(rest[:first]):
            tape = None
            warnings.warn(
                f"{self._name} runs its forward pass again, since an input was copied or recomputed.",
                stacklevel=1,
            )
        if tape is None:
            tape = Tape(
                lambda leaves: self._run(leaves, handle, self._has_gradients(needed)), tensors, needed
            )
        orders = [order for order, need in zip(self._gradient_orders, needed, strict=True) if need]
        return fresh(tape.gradients(cotangents), orders, [each for each in rest if each is not None])

    def _fake_outputs(self, tensors: Tensors, handle: int) -> list[torch.Tensor]:
        with torch.no_grad():
            return list(map(empty_in_order, self._run(tensors, handle, False), self._output_orders))

    def _fake_infer(self, *arguments: Any) -> Any:
        return _packed(self._fake_outputs(arguments[: self._count], sum(arguments[self._count :])))

    def _fake_forward(self, *arguments: Any) -> Tensors:
        outputs = self._fake_outputs(arguments[: self._count], arguments[-1])
        return (*outputs, new_ticket(outputs[0]))

    def _fake_backward(self, *arguments: Any) -> Tensors:
        each = zip(arguments[: self._count], self._gradient_orders, arguments[-2], strict=True)
        return [empty_in_order(tensor, order) for tensor, order, need in each if need]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: Ops, *arguments: Any) -> Tensors:
        ctx.ops = ops
        return ops.record(ctx, arguments)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        *saved, ticket = ctx.saved_tensors
        # The compiler sees this copy, so it can write the gradient in that layout from the start.
        given = [None if each is None else each.contiguous() for each in cotangents]
        found = iter(ctx.ops.backward(*saved, *given, ticket, ctx.needed, ctx.handle))
        return tuple(next(found) if need else None for need in ctx.needs_input_grad)


def _packed(results: Tensors) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
