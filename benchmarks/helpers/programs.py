"""The programs that the scripts measure, as text: seeds, public submissions, and slowed-down copies."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from evolve.evaluator import device
from evolve.evaluator.device import CPU, Card
from evolve.evaluator.protocol import UsageError
from evolve.programs import program
from evolve.programs.knobs import Value
from evolve.search.creation import built_in_seeds

ROOT = Path(__file__).resolve().parents[2]
SEEDS = ROOT / "seeds" / "vectorsum"
TORCH_SUM = "import torch\n\n\ndef custom_kernel(data):\n    return torch.sum(data[0])\n"

EXTRA_PASSES = """

one_pass = custom_kernel


def custom_kernel(data):
    x, out = data
    total = one_pass(data)
    spare = out.new_empty(1)
    for share in {shares}:
        one_pass((x[: max(1, int(share * x.numel()))], spare))
    return total
"""
HOST_WAIT = """

from time import perf_counter_ns

at_once = custom_kernel


def custom_kernel(data):
    until = perf_counter_ns() + {ns}
    while perf_counter_ns() < until:
        pass
    return at_once(data)
"""


def seed_files(card: Card) -> list[Path]:
    return built_in_seeds("vectorsum", card.short_name)


def seed(name: str, **values: Value) -> str:
    source = program.read(SEEDS / f"{name}.py", "seed")
    if unknown := values.keys() - program.knobs(source).keys():
        raise UsageError(f"The seed {name} has no knob {min(unknown)}. Bring the benchmark up to date.")
    return program.with_knobs(source, values)


def fast_seed(card: Card) -> str:
    if card == CPU:
        return seed("cpu_c", LANES=32)
    return seed("cuda_collector", THREADS=256, LOADS=3, WINDOW_KB=40, POLICY=".cs")


def grid(source: str) -> list[str]:
    """The program at every setting of its knobs. The last knob turns fastest."""
    knobs = program.knobs(source)
    settings = itertools.product(*(knob.choices for knob in knobs.values()))
    return [program.with_knobs(source, dict(zip(knobs, values, strict=True))) for values in settings]


def peer_files(folder: Path) -> list[Path]:
    if not (found := sorted(folder.resolve().glob("vectorsum_*.py"))):
        raise UsageError(f"There is no vectorsum_*.py in {folder}. Give --peers the folder that holds them.")
    return found


def level_1(checkout: Path) -> dict[int, Path]:
    """KernelBench's problems, by their numbers."""
    if not (found := list((checkout.resolve() / "KernelBench" / "level1").glob("[0-9]*_*.py"))):
        raise UsageError(f"{checkout} holds no KernelBench/level1. Give a checkout of KernelBench.")
    return dict(sorted((int(path.name.partition("_")[0]), path) for path in found))


def use_only_gpu(gpu: str) -> Card:
    """Make it the only GPU that torch sees in this process."""
    card = device.find(gpu)
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if card == CPU else card.uuid
    return card


def replaced(source: str, old: str, new: str) -> str:
    if old not in source:
        raise UsageError(f"A program no longer holds {old!r}. Bring the benchmark up to date.")
    return source.replace(old, new)


def with_passes(source: str, passes: float) -> str:
    """Reads its input `passes` times, and keeps the first sum."""
    whole, part = divmod(passes - 1, 1)
    return source + EXTRA_PASSES.format(shares=[1] * int(whole) + [round(part, 3)] * (part > 0))


def with_host_wait(source: str, ns: int) -> str:
    return source + HOST_WAIT.format(ns=ns)
