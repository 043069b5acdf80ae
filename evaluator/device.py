"""Finding the GPU, and reading its state, through NVML. This needs neither torch nor a context."""

import contextlib
import difflib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .protocol import UsageError

# Slowed by heat, by the hardware, or by the power brake. The software power cap is ordinary under load.
THROTTLED = 0x8 | 0x20 | 0x40 | 0x80

Capability = tuple[int, int]
KNOWN_GPUS: dict[Capability, str] = {  # Short names, by compute capability.
    (7, 0): "v100",
    (7, 5): "t4 rtx2080",
    (8, 0): "a100 a30 a800",
    (8, 6): "a10 a10g a40 a4000 a5000 a6000 rtx3060 rtx3070 rtx3080 rtx3090",
    (8, 9): "l4 l20 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090",
    (9, 0): "h100 h20 h200 h800 gh200",
    (10, 0): "b200 gb200",
    (10, 3): "b300 gb300",
    (12, 0): "rtx5060 rtx5070 rtx5080 rtx5090",
    (12, 1): "gb10",
}
CAPABILITIES = {name: level for level, names in KNOWN_GPUS.items() for name in names.split()}


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    slot: int = field(default=0, compare=False)  # Tells apart the workers that share one CPU.

    @property
    def key(self) -> str:
        """Judges with the same key share one GPU lock."""
        return f"{self.uuid}-{self.slot}" if self.slot else self.uuid

    @property
    def short_name(self) -> str:
        """`h100` for `NVIDIA H100 80GB HBM3`, and `rtx4090` for `NVIDIA GeForce RTX 4090`."""
        found = re.search(r"(RTX |GTX )?\w*\d\w*", self.name)
        return (found[0] if found else self.name).replace(" ", "").lower()

    def is_called(self, wanted: str) -> bool:
        """By whole words, so that an L40 is no L4."""
        words, name = (" ".join(re.findall(r"[a-z0-9]+", text.lower())) for text in (wanted, self.name))
        return words == self.short_name or f" {words} " in f" {name} "


CPU = Card("CPU", "cpu")


def installed() -> list[Card]:
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        return [Card(pynvml.nvmlDeviceGetName(h), pynvml.nvmlDeviceGetUUID(h)) for h in handles]
    except pynvml.NVMLError:
        return []


def cards() -> list[Card]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves in view."""
    return visible(installed(), os.getenv("CUDA_VISIBLE_DEVICES"))


def called(wanted: str) -> list[Card]:
    return [card for card in (CPU, *cards()) if card.is_called(wanted)]


def capability(gpu_name: str) -> Capability | None:
    """The compute capability of a GPU that is here or whose name is known. None for any other."""
    import pynvml

    for card in cards():
        if card.is_called(gpu_name):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
                major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
                return major, minor
    return CAPABILITIES.get(_short_name(gpu_name))


def nearest_known(gpu_name: str) -> str | None:
    """The known name that `gpu_name` most resembles, if it resembles any."""
    return next(iter(difflib.get_close_matches(_short_name(gpu_name), [*CAPABILITIES, "cpu"], n=1)), None)


def _short_name(typed: str) -> str:
    """`rtx5090` for `rtx-5090`, and `a100` for `A100_80GB`."""
    return Card(re.sub(r"[\W_]+", " ", typed).upper(), "").short_name


def visible(found: list[Card], selection: str | None) -> list[Card]:
    if selection is None:
        return found
    return [
        card
        for word in filter(None, map(str.strip, selection.split(",")))
        for index, card in enumerate(found)
        if word == str(index) or card.uuid.startswith(word)
    ]


def find(wanted: str) -> Card:
    if wanted.lower() == "cpu":
        return CPU
    present = cards()
    if wanted.lower() == "auto":
        return present[0] if present else CPU
    for card in present:
        if card.is_called(wanted):
            return card
    found = ", ".join(card.name for card in present) or "no NVIDIA GPU"
    remedy = f"--gpu {present[0].short_name}" if present else "--gpu cpu"
    raise UsageError(f"There is no {wanted!r} here: found {found}. Use {remedy}, or a machine with that GPU.")


def select(
    wanted: str, workers: int | None = None, devices: Sequence[int] | None = None, home: str | None = None
) -> list[Card]:
    """GPUs of one kind, one for each worker. That with the uuid `home` comes first, if it may be used."""
    if devices:
        chosen = _numbered(devices, wanted)
    elif (first := find(wanted)) == CPU:
        return [replace(CPU, slot=slot) for slot in range(workers or 1)]
    else:
        chosen = [card for card in dict.fromkeys(cards()) if card.short_name == first.short_name]
        chosen = [card for card in chosen if wanted.lower() == "auto" or card.is_called(wanted)]
    if workers and workers > len(chosen):
        where = "--devices names" if devices else "this machine shows"
        raise UsageError(
            f"--workers {workers} needs a GPU for each, and {where} {len(chosen)} {chosen[0].short_name}. "
            "Ask for fewer."
        )
    chosen.sort(key=lambda card: card.uuid != home)
    return chosen[: workers or (len(chosen) if devices else 1)]


def _numbered(devices: Sequence[int], wanted: str) -> list[Card]:
    """Numbered as torch would, among those that `CUDA_VISIBLE_DEVICES` leaves in view."""
    present = cards()
    found = ", ".join(f"{number}: {card.name}" for number, card in enumerate(present)) or "no NVIDIA GPU"
    if wanted.lower() == "cpu":
        raise UsageError("--devices names GPUs, and these kernels are for the CPU. Use --workers N.")
    if max(devices) >= len(present):
        remedy = "Choose among those" if present else "On the CPU, use --workers N"
        raise UsageError(f"There is no device {max(devices)} here: found {found}. {remedy}.")
    chosen = list(dict.fromkeys(present[number] for number in devices))
    kind = chosen[0].short_name if wanted.lower() == "auto" else wanted
    if not all(card.is_called(kind) for card in chosen):
        raise UsageError(f"A run uses one kind of GPU, here {kind!r}: found {found}. Change --devices.")
    return chosen


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin")


@dataclass(frozen=True)
class Health:
    throttled: bool = False
    processes: int = 0
    utilization: int = 0  # Percent, over the last second or less.


def is_idle(card: Card) -> bool:
    """Whether no kernel has just run. False if NVML cannot tell, and always true of the CPU."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        if card != CPU:
            pynvml.nvmlInit()
            return not pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(card.uuid)).gpu
    return card == CPU


def health(card: Card, thorough: bool = False) -> Health:
    """What NVML will not tell counts as healthy."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        throttled = bool(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & THROTTLED)
        if not thorough:
            return Health(throttled)
        processes = len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        return Health(throttled, processes, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
    return Health()
