"""The sizes at which a kernel is timed, and those at which it is only checked."""

import itertools
import math
import random
from collections.abc import Mapping

import torch

from ...protocol import Json, UsageError
from .portable import shape_at

Sizes = dict[str, int]
MAX_TIMED = 16
AWKWARD = (2, 3, 7, 17, 31, 33, 127, 129, 255, 257, 1000, 1023, 1025, 4097, 65_537)
RANDOM_SIZES = 4


def timed(dims: Mapping[str, Json]) -> list[Sizes]:
    """Every mix of the listed sizes, with all ranges together at their start, their middle and their end."""
    listed = {name: dim["sizes"] for name, dim in dims.items() if "sizes" in dim}
    ranges = {name: dim["range"] for name, dim in dims.items() if "range" in dim}
    steps = [{name: _steps(*span)[step] for name, span in ranges.items()} for step in range(3)]
    if (count := math.prod(map(len, listed.values())) * (3 if ranges else 1)) > MAX_TIMED:
        raise UsageError(
            f"--dim asks for {count} timed shapes, and the limit is {MAX_TIMED}. List fewer sizes."
        )
    mixes = (dict(zip(listed, mix, strict=True)) for mix in itertools.product(*listed.values()))
    return _distinct([{name: (mix | step)[name] for name in dims} for mix in mixes for step in steps])


def _steps(low: int, high: int) -> tuple[int, int, int]:
    return low, min(max(low, 2 ** round(math.log2(low * high) / 2)), high), high


def checked(dims: Mapping[str, Json], timed: list[Sizes]) -> list[Sizes]:
    """The ends of each range, sizes around powers of two, and some that are drawn anew for each job."""
    chance, found = random.SystemRandom(), list[Sizes]()
    ranges = {name: dim["range"] for name, dim in dims.items() if "range" in dim}
    for name, (low, high) in ranges.items():
        edges = [size for size in (low, low + 1, *AWKWARD, high - 1, high) if low <= size <= high]
        found += [timed[index % len(timed)] | {name: size} for index, size in enumerate(edges)]
        found += [timed[0] | {name: high}, timed[-1] | {name: low}]
    for draw in range(RANDOM_SIZES if ranges else 0):
        spans = {name: (low, max(low, high >> 3 * (draw % 2))) for name, (low, high) in ranges.items()}
        found.append(chance.choice(timed) | {name: chance.randint(*span) for name, span in spans.items()})
    return [sizes for sizes in _distinct(found) if sizes not in timed]


def bytes_at(spec: Json, sizes: Sizes) -> int:
    """Of the tensor arguments. A module's own tensors exist already."""
    arguments = (each for each in spec["tensors"] if "path" not in each)
    return sum(
        math.prod(shape_at(each["shape"], sizes)) * getattr(torch, each["dtype"]).itemsize
        for each in arguments
    )


def _distinct(all_sizes: list[Sizes]) -> list[Sizes]:
    return list({tuple(sizes.items()): sizes for sizes in all_sizes}.values())
