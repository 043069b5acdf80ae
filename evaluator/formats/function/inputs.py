"""Draws the inputs of a case: the arguments, a module's weights, and the incoming gradients."""

import functools
from collections.abc import Iterator

import torch

from ... import attachments
from ...protocol import Json
from ...task import Case
from . import values
from .portable import flatten_result
from .runner import Runner


class Unsupported(Exception):
    """The original runs, but does what no op can. The message has the remedy."""


class Inputs:
    def __init__(self, spec: Json, original: Runner, device: torch.device) -> None:
        self._spec, self._original, self._device = spec, original, device
        self.written: frozenset[int] = frozenset()  # The tensors that the original writes into.

    def generate(self, case: Case, seed: int) -> Json:
        generator = torch.Generator(self._device).manual_seed(seed)
        if "use" in case:
            return {"calls": [self._call(case, generator) for _ in range(2)], "use": case["use"]}
        return {"calls": [self._call(case, generator)]}

    def variants(self, has_integer_output: bool) -> Iterator[Case]:
        """The ways in which a kernel is checked, beyond its sizes."""
        specs = self._spec["tensors"]
        if any("float" in spec["dtype"] and "path" not in spec for spec in specs):
            yield from ({"inputs": "scaled up"}, {"inputs": "scaled down"})
            if not has_integer_output:  # Among equal values, any index or subgradient is right.
                yield {"inputs": "zero"} | ({"gradients": "off"} if self._spec["backward"] else {})
        if any(spec.get("is_parameter") for spec in specs):
            yield {"weights": "with other signs"}
        if any("path" in spec and not (spec["is_parameter"] and "float" in spec["dtype"]) for spec in specs):
            yield {"weights": "shuffled"}  # Nothing else changes a mask, or a table of integers.
        if self._spec["backward"]:
            yield from ({"gradients": "off"}, {"backward": "twice"})
            if sum(spec["needs_grad"] for spec in specs) > 1:
                yield from ({"gradients": "the first"}, {"gradients": "all but the first"})
        yield from ({"use": "two calls in a row"}, {"use": "two threads"})
        if self._device.type == "cuda":
            yield from ({"use": "two side streams"}, {"use": "a CUDA graph"})

    def _call(self, case: Case, generator: torch.Generator) -> Json:
        specs, gradients = self._spec["tensors"], case.get("gradients", "all")
        drawn = [
            values.vary(self._weights[spec["path"]], spec, generator, case.get("weights"))
            if "path" in spec
            else values.draw(spec, case, generator, values.scale(spec, case.get("inputs")))
            for spec in specs
        ]
        if not self._spec["backward"] or gradients == "off":
            return {"tensors": drawn}
        wanted = [tensor for tensor, spec in zip(drawn, specs, strict=True) if spec["needs_grad"]]
        for tensor in {"all": wanted, "the first": wanted[:1], "all but the first": wanted[1:]}[gradients]:
            tensor.requires_grad_()
        call = {"tensors": drawn, "cotangents": self._cotangents(drawn, generator)}
        return call | {"backward passes": 2} if "backward" in case else call

    def _cotangents(self, drawn: list[torch.Tensor], generator: torch.Generator) -> list[torch.Tensor | None]:
        """One for each of the original's outputs, or None for an output that has no gradient."""
        for index in self.written:
            if drawn[index].requires_grad:
                raise Unsupported(
                    f"it writes into {self._spec['tensors'][index]['name']}, which also needs a gradient. "
                    "Leave --backward out, or give examples in which only other inputs require grad"
                )
        spare = [each.clone() if index in self.written else each for index, each in enumerate(drawn)]
        flatten_result(self._original.forward(spare, with_grad=True), outputs := list[torch.Tensor]())
        if not any(each.requires_grad for each in outputs):
            raise Unsupported("no output depends on an input that has a gradient. Leave --backward out")
        return [
            torch.randn(each.shape, generator=generator, device=self._device).to(each.dtype)
            if each.requires_grad
            else None
            for each in outputs
        ]

    @functools.cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        file = attachments.path(self._spec["attachments"][0])
        weights: dict[str, torch.Tensor] = torch.load(file, self._device, weights_only=True)
        return weights
