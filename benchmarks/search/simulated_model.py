"""A stand-in for a model, which answers a plan with a made-up program and its time. It reads no prompt.

A program follows one of its landscape's approaches, and takes that approach's best time, times what is still
unpolished in it. An edit polishes, a rewrite draws an approach, a port changes the language, and a crossover
keeps the better approach of two. Every number here is an assumption, and none was fitted to a real model.
"""

import math
import random
from dataclasses import dataclass, replace

from evolve.evaluator.protocol import Kernel, Result

BASELINE_US = 100.0
APPROACHES = 8
NOISE = 0.005  # Of a timing.
TRICK = 0.9  # What each trick leaves of the time.
LANGUAGES = ("@triton.jit", "__global__")
SCHEDULES = ("", "tl.atomic_add", "multi_processor_count", "ld.acquire")


@dataclass(frozen=True)
class Landscape:
    """Gaps and spreads are natural logarithms of ratios of times."""

    about: str
    typical_us: float = 50.0  # The best time of a typical approach.
    spread: float = 0.25  # Between the best times of approaches.
    first_gap: float = 0.35  # From an approach's best time to a first attempt at it.
    deception: float = 0.0  # How much wider that gap is for a better approach.
    edit_gains: float = 0.55  # The chance that an edit that works is an improvement.
    edit_fails: float = 0.2
    rewrite_fails: float = 0.4  # A port and a crossover too.
    hopeless: float = 0.2  # The share of failures that no repair fixes.
    repair_works: float = 0.65  # On the others.
    tricks: int = 0  # Gains that edits find in each approach, and that only a crossover takes to another.
    is_chain: bool = False  # Whether a rewrite reaches only the approaches next to its parent's.
    kernel_seeds: int = 0  # Besides the PyTorch seed.


LANDSCAPES = {
    "plain": Landscape("Approaches and polish matter alike"),
    "one hill": Landscape("Only polish matters", spread=0.02, first_gap=0.8, edit_gains=0.7),
    "many hills": Landscape("Only the approach matters", spread=0.5, first_gap=0.08),
    "deceptive": Landscape(
        "The better an approach, the slower its first attempt", spread=0.35, deception=1.5
    ),
    "stepping stones": Landscape("The best approaches are reached only through slow ones", is_chain=True),
    "building blocks": Landscape("Gains from several approaches add up in a crossover", spread=0.1, tricks=2),
    "buggy": Landscape(
        "Most replies fail, and repairs work", edit_fails=0.5, rewrite_fails=0.8, hopeless=0.05
    ),
    "hopeless": Landscape("Most rewrites fail, and few can be repaired", rewrite_fails=0.7, hopeless=0.8),
    "strong baseline": Landscape("Most first attempts lose to PyTorch", typical_us=95.0, first_gap=0.5),
    "good seeds": Landscape(
        "Four seeds are close to the best", spread=0.06, first_gap=0.12, edit_gains=0.3, kernel_seeds=4
    ),
}


@dataclass(frozen=True)
class Program:
    approach: int | None = None  # None for PyTorch.
    language: int = 0
    gap: float = 0.0
    tricks: frozenset[tuple[int, int]] = frozenset()
    error: int | None = None  # It says nothing of whether the program is hopeless.
    is_hopeless: bool = False


class SimulatedModel:
    def __init__(self, landscape: Landscape, seed: str) -> None:
        self.landscape, self.chance = landscape, random.Random(seed)
        self.offsets = [self.chance.gauss(0, landscape.spread) for _ in range(APPROACHES)]
        if landscape.is_chain:  # The chain starts at 0, and every second approach on it is a step back.
            self.offsets = [0.25 * (step % 2) - 0.25 * (step // 2) for step in range(APPROACHES)]
        self.in_cuda = [self.chance.gauss(0, 0.08) for _ in range(APPROACHES)]

    @property
    def floor_us(self) -> float:
        """Below any program, as an estimate from bytes and FLOPs usually is."""
        best = min(offset + min(0, cuda) for offset, cuda in zip(self.offsets, self.in_cuda, strict=True))
        return (
            0.8 * self.landscape.typical_us * math.exp(best) * TRICK ** (self.landscape.tricks * APPROACHES)
        )

    def seeds(self) -> list[Program]:
        kernels = (self._first_attempt(number, number % 2) for number in range(self.landscape.kernel_seeds))
        return [Program(), *(replace(kernel, gap=kernel.gap / 2) for kernel in kernels)]

    def reply(self, operator: str, parent: Program, other: Program | None) -> Program:
        landscape, chance = self.landscape, self.chance
        if operator == "repair":
            if not parent.is_hopeless and chance.random() < landscape.repair_works:
                return replace(parent, error=None)
            return replace(parent, error=chance.choice([parent.error, chance.randrange(1 << 20)]))
        is_edit = operator == "edit" and parent.approach is not None
        child = self._edit(parent) if is_edit else self._restructure(operator, parent, other)
        if chance.random() < (landscape.edit_fails if is_edit else landscape.rewrite_fails):
            is_hopeless = chance.random() < landscape.hopeless
            return replace(child, error=chance.randrange(1 << 20), is_hopeless=is_hopeless)
        return child

    def time_us(self, program: Program) -> float:
        if program.approach is None:
            return BASELINE_US
        offset = self.offsets[program.approach] + program.language * self.in_cuda[program.approach]
        return self.landscape.typical_us * math.exp(offset + program.gap) * TRICK ** len(program.tricks)

    def result(self, program: Program) -> Result:
        if program.error is not None:
            return Result("wrong", f"error {program.error}")
        launches = 0 if program.approach is None else 1 + program.approach // len(SCHEDULES)
        time_us = self.time_us(program) * math.exp(self.chance.gauss(0, NOISE))
        kernels = [Kernel("kernel", 32, 0, 0, 128, 1.0)] * launches
        return Result("ok", time_us=time_us, baseline_us=BASELINE_US, kernels=kernels)

    def _edit(self, parent: Program) -> Program:
        assert parent.approach is not None
        if self.chance.random() >= self.landscape.edit_gains:
            return replace(parent, gap=parent.gap + self.chance.expovariate(1 / 0.08))
        own = {(parent.approach, number) for number in range(self.landscape.tricks)}
        tricks = parent.tricks | set(sorted(own - parent.tricks)[:1])
        return replace(parent, gap=parent.gap * self.chance.uniform(0.4, 0.9), tricks=tricks)

    def _restructure(self, operator: str, parent: Program, other: Program | None) -> Program:
        """Whatever the operator, the reply to a PyTorch parent is a first kernel."""
        chance = self.chance
        if parent.approach is not None and operator == "port":
            return replace(parent, language=1 - parent.language, gap=parent.gap + chance.uniform(0, 0.15))
        if parent.approach is not None and operator == "crossover" and other:
            kernels = [each for each in (parent, other) if each.approach is not None]
            better = min(kernels, key=lambda each: self.offsets[each.approach or 0])
            gap = sum(each.gap for each in kernels) / len(kernels) + chance.uniform(0, 0.1)
            return replace(better, gap=gap, tricks=parent.tricks | other.tricks)
        approach = chance.randrange(APPROACHES)
        if self.landscape.is_chain:
            step = 0 if parent.approach is None else parent.approach + chance.choice([-1, 1, 1])
            approach = min(max(step, 0), APPROACHES - 1)
        return self._first_attempt(approach, parent.language)

    def _first_attempt(self, approach: int, language: int) -> Program:
        gap = self.landscape.first_gap * self.chance.uniform(0.3, 1.7)
        return Program(approach, language, gap + self.landscape.deception * max(0, -self.offsets[approach]))


def source(program: Program, number: int) -> str:
    """Text that puts each approach in its own cell of the grid, and each program in its own structure."""
    if program.approach is None:
        return f"NUMBER = {number}\n"
    return f"N{number} = '{LANGUAGES[program.language]} {SCHEDULES[program.approach % len(SCHEDULES)]}'\n"
