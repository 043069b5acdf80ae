"""Varies weights that start as constants, such as a norm's ones and zeros, which a kernel could ignore.

A solution may rename, transpose or fold its weights while it is built, so they cannot be set afterwards.
They are varied as they are created instead. A traced build finds the operation that fills each one, and a
second build changes what that operation wrote. Random weights need only another seed.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...closeness import tensors
from .. import state

Build = Callable[[], torch.nn.Module]
FILLS = {
    *("ones", "zeros", "full", "ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"),
    *("fill_", "zero_", "eye", "arange", "linspace", "lift_fresh"),
}


class Weight(NamedTuple):
    """A tensor of the reference that is to be varied."""

    name: str
    shape: tuple[int, ...]
    is_zero: bool
    is_parameter: bool
    may_flip_sign: bool = False


@dataclass(eq=False)
class Fill:
    """An operation that wrote fixed values to a whole tensor."""

    number: int
    shape: tuple[int, ...]
    is_zero: bool
    is_parameter: bool
    overwritten: bool = False  # Before anything had read it.
    read: bool = False
    names: set[str] = field(default_factory=set)  # The finished model's tensors that were made from it.


class Watch(TorchDispatchMode):
    """Numbers the fills, follows their values from tensor to tensor, and varies the `chosen` ones."""

    def __init__(self, chosen: dict[int, Callable[[torch.Tensor], None]]) -> None:
        super().__init__()
        self.chosen, self.fills = chosen, list[Fill]()
        self.sources: dict[int, set[Fill]] = {}  # By the address of a tensor's storage.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (isinstance(result, torch.Tensor) and result.layout == torch.strided and result.numel()):
            return result
        is_whole = result.nbytes == result.untyped_storage().nbytes()
        is_fill = name in FILLS and is_whole and result.is_floating_point()
        if func.is_view and not is_fill:
            return result
        ignores_old = is_fill or name == "copy_" or torch.Tag.nondeterministic_seeded in func.tags
        sources = {
            fill for each in tensors(args[ignores_old and is_whole :]) for fill in self.sources_of(each)
        }
        for fill in sources:
            fill.read = True
        if args and result is args[0] and name != "lift_fresh":
            for fill in self.sources_of(result) - sources:
                fill.overwritten = not fill.read
        if is_fill:
            is_parameter = bool(args) and isinstance(args[0], torch.nn.Parameter) and result is args[0]
            self.fills.append(
                Fill(len(self.fills), tuple(result.shape), not result.float().any(), is_parameter)
            )
            sources = {self.fills[-1]}
            if vary := self.chosen.get(len(self.fills) - 1):
                vary(result.detach())
        self.sources[result.untyped_storage().data_ptr()] = sources
        return result

    def sources_of(self, tensor: torch.Tensor) -> set[Fill]:
        is_dense = tensor.layout == torch.strided
        return self.sources.get(tensor.untyped_storage().data_ptr(), set()) if is_dense else set()


def find(build: Build, carried: Collection[str]) -> list[Weight]:
    """The reference's parameters with fixed values, and then its constant buffers that no call changes.

    Any other buffer, such as a causal mask or a table of frequencies, is part of what the model computes.
    """
    model, fills = _trace(build)
    buffers = {name: each for name, each in model.named_buffers() if name not in carried}
    constant = {
        name: each for name, each in buffers.items() if each.is_floating_point() and _is_constant(each)
    }
    wanted = dict(model.named_parameters()) | constant
    found = []
    for fill in fills:
        whole = [name for name in sorted(fill.names & wanted.keys()) if wanted[name].numel() == _size(fill)]
        if whole:
            found.append(Weight(whole[0], fill.shape, fill.is_zero, whole[0] not in constant))
    return sorted(found, key=lambda weight: not weight.is_parameter)


def build_varied(build: Build, weights: Sequence[Weight]) -> torch.nn.Module:
    """Build the reference or a solution, with the same varied values for each of these weights."""
    if not weights:
        return build()
    free = [fill for fill in _trace(build)[1] if not fill.overwritten]
    waiting, chosen = dict(enumerate(weights)), dict[int, Callable[[torch.Tensor], None]]()
    clues: list[Callable[[Weight, Fill], bool]] = [
        lambda weight, fill: weight.name in fill.names,
        lambda weight, fill: weight.is_parameter == fill.is_parameter,
        lambda weight, fill: True,
    ]
    for clue in clues:  # Among fills that fit equally well, the order of creation decides.
        for seed, weight in list(waiting.items()):
            alike = (fill for fill in free if (_size(fill), fill.is_zero) == (_size(weight), weight.is_zero))
            if fill := next((each for each in alike if clue(weight, each)), None):
                chosen[fill.number] = _variation(waiting.pop(seed), seed)
                free.remove(fill)
    with Watch(chosen):
        return build()


def _trace(build: Build) -> tuple[torch.nn.Module, list[Fill]]:
    with Watch({}) as watch:
        model = build()
    for name, value in state.values(model).items():
        sources = watch.sources_of(value) if isinstance(value, torch.Tensor) else set()
        for fill in sources:
            fill.names.add(name)
            fill.is_parameter |= isinstance(value, torch.nn.Parameter) and len(sources) == 1
    return model, watch.fills


def _variation(weight: Weight, seed: int) -> Callable[[torch.Tensor], None]:
    """Scale each element by 20 to 50% either way, and give each zero a value of that size."""

    def vary(tensor: torch.Tensor) -> None:
        generator = torch.Generator().manual_seed(
            seed
        )  # The global one must stay in step with the reference's.
        size, up, flip = torch.rand(3, *weight.shape, generator=generator, device="cpu", dtype=torch.float32)
        step = arranged((0.2 + 0.3 * size) * torch.where(up < 0.5, 1, -1), tensor)
        sign = arranged(torch.where(flip < 0.25 * weight.may_flip_sign, -1, 1), tensor)
        old = tensor.double()
        tensor.copy_(
            torch.where(old == 0, step if weight.may_flip_sign else step.abs(), old * (1 + step) * sign)
        )

    return vary


def arranged(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the shape of `like`, transposed if that is what tells the two shapes apart."""
    values, shape = values.squeeze(), list(like.squeeze().shape)
    if sorted(values.shape) == sorted(shape) and len(set(shape)) == len(shape):
        values = values.permute([values.shape.index(size) for size in shape])
    return values.reshape(like.shape).to(like.device)


def _size(item: Weight | Fill) -> int:
    return torch.Size(item.shape).numel()


def _is_constant(tensor: torch.Tensor) -> bool:
    values = tensor.flatten().double()
    return bool(len(values) and values[0].isfinite() and (values == values[0]).all())
