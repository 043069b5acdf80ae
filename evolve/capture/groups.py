"""Sorts a step's calls into groups that one kernel could serve, and estimates the floor of each."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..evaluator.closeness import tensors
from ..evaluator.formats.function import embedding, portable, sizes
from ..evaluator.formats.function.runner import copy_of
from ..evaluator.judge import floor
from ..evaluator.protocol import Machine
from .attributes import Attributes
from .tracing import Call, Form

Example = tuple[tuple[Any, ...], dict[str, Any]]
Shapes = tuple[torch.Size, ...]


@dataclass(eq=False)
class Group:
    """The calls of like layers, or of one function, whose arguments differ at most in their sizes."""

    kind: Any
    target: Any  # One of those layers, without its idle attributes, or the function.
    form: Form
    calls: list[Call] = field(default_factory=list)
    time_us: float = 0.0  # In one step, with the calls inside these.
    floor_us: float | None = None
    examples: dict[Shapes, Example] = field(default_factory=dict)  # On the CPU, to spare the GPU's memory.

    @property
    def has_backward(self) -> bool:
        return any(call.has_backward for call in self.calls)

    @property
    def needs_grad(self) -> list[bool]:
        """For each tensor argument."""
        flags = zip(*(call.needs_grad for call in self.calls), strict=True)
        return [self.has_backward and any(each) for each in flags]

    @property
    def gain_us(self) -> float:
        return max(0.0, self.time_us - self.floor_us) if self.floor_us else 0.0

    def keep(self, shapes: Shapes, example: Example) -> None:
        """Of too many shapes, the smallest and the largest always stay."""
        if shapes not in self.examples:
            self.examples[shapes] = _moved(example, torch.device("cpu"))
        if len(self.examples) > sizes.MAX_TIMED:
            by_size = sorted(self.examples, key=lambda each: sum(shape.numel() for shape in each))
            del self.examples[by_size[len(by_size) // 2]]

    def example(self, shapes: Shapes, device: torch.device) -> Example:
        example = _moved(self.examples[shapes], device)
        for tensor, needs_grad in zip(tensors(example), self.needs_grad, strict=True):
            tensor.requires_grad_(needs_grad)
        return example

    def call(self, example: Example) -> Any:
        """On copies that are no leaves, since the layer may work in place."""
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, example)
        function = self.target.forward if isinstance(self.target, torch.nn.Module) else self.target
        return function(*args, **kwargs)


class Groups:
    def __init__(self, calls: list[Call], included: Collection[Any], attributes: Attributes) -> None:
        """A layer with others inside it gets a group only if it is `included`."""
        of_layers = (call for call in calls if call.parent and isinstance(call.kind, type))
        self._parents = {each.kind for call in of_layers for each in call.lineage() if each is not call}
        self._included, self._attributes = included, attributes
        self._layers: dict[int, tuple[Any, Any, str]] = {}  # By id: a layer, its bare copy and its likeness.
        self._groups: dict[Any, Group] = {}
        group_of = {}
        for call in calls:
            if key := self._key(call):
                target = self._layers[id(call.target)][1]
                group_of[call] = self._groups.setdefault(key, Group(call.kind, target, call.form))
                group_of[call].calls.append(call)
            for group in {group_of[each] for each in call.lineage() if each in group_of}:
                group.time_us += call.forward_us + call.backward_us

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def keep_example(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (group := self._groups.get(self._key(call))) and not call.form.unsupported:
            group.keep(call.shapes, (args, dict(sorted(kwargs.items()))))

    def _key(self, call: Call) -> Any:
        if call.kind in self._parents and not is_included(call.kind, self._included):
            return None
        if id(call.target) not in self._layers:
            self._layers[id(call.target)] = call.target, *self._bare(call.target)
        return call.kind, self._layers[id(call.target)][2], call.form

    def _bare(self, target: Any) -> tuple[Any, str]:
        if embedding.is_module(target):
            with contextlib.suppress(Exception):  # It cannot be copied, which its task's capture explains.
                bare = self._attributes.without_idle_ones(target)
                held = [(t.shape, t.stride(), t.dtype, t.requires_grad) for t in _tensors_of(bare)]
                return bare, repr((portable.describe(bare), held))
        return target, ""


def is_included(kind: Any, included: Collection[Any]) -> bool:
    return any(each in getattr(kind, "__mro__", [kind]) for each in included)


def estimate_floor(group: Group, device: torch.device, machine: Machine) -> float | None:
    """For all of its calls in a step. None if the layer does not run by itself."""
    # A checkpointed layer has two calls for one backward pass.
    counts = Counter((call.shapes, call.has_backward) for call in group.calls)
    try:
        floors = {
            (shapes, has_backward): _floor_us(
                group, group.example(shapes, device), has_backward, device, machine
            )
            for shapes in group.examples
            for has_backward in {each for _, each in counts}
        }
    except Exception:  # noqa: BLE001 - the user's code may raise anything
        return None
    typical = sum(floors.values()) / max(len(floors), 1)  # For a size that only the profiled step had.
    return sum(count * floors.get(key, typical) for key, count in counts.items()) or None


def _floor_us(
    group: Group, example: Example, has_backward: bool, device: torch.device, machine: Machine
) -> float:
    inputs = [*tensors(example), *_tensors_of(group.target)]
    wanted, work = [each for each in inputs if each.requires_grad], floor.Work()
    cast = torch.autocast(device.type, group.form.autocast, enabled=bool(group.form.autocast))
    with torch.set_grad_enabled(has_backward), cast, work:
        outputs = tensors(group.call(example))
    if roots := [each for each in outputs if each.requires_grad]:
        cotangents = [torch.ones_like(each) for each in roots]
        with work:
            outputs += tensors(torch.autograd.grad(roots, wanted, cotangents, allow_unused=True))
        work.bytes_read_again = sum(each.nbytes for each in inputs)
    work.returned(outputs)
    return floor.least_us(work, device, machine)


def _tensors_of(target: Any) -> list[torch.Tensor]:
    return [*target.parameters(), *target.buffers()] if isinstance(target, torch.nn.Module) else []


def _moved(example: Example, device: torch.device) -> Example:
    with torch.inference_mode(False):
        moved: Example = tree_map_only(torch.Tensor, functools.partial(copy_of, device=device), example)
    return moved
