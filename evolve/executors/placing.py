"""Which kind of GPU a command evaluates on, by its options and by what is here or in the cluster."""

import logging

from ..evaluator import device
from ..evaluator.protocol import UsageError
from ..settings import Settings
from .connection import Connection

log = logging.getLogger("evolve")


def kind(settings: Settings) -> str:
    """`--gpu`, made definite where `--ray` or `--devices` decides it. Workers that cannot be had raise."""
    if not settings.ray:
        card = device.select(settings.gpu, settings.workers, settings.devices)[0]
        return card.short_name if settings.devices else settings.gpu
    with Connection(settings.ray) as connection:
        gpu = connection.commonest_gpu() if settings.gpu == "auto" else settings.gpu
    if (settings.gpu, gpu) == ("auto", "cpu"):
        log.warning("The Ray cluster has no GPU, so these are CPU kernels, and their times are the CPU's.")
    return gpu


def in_reach(gpu: str, settings: Settings) -> bool:
    return bool(settings.ray or device.called(gpu))


def moved(gpu: str, settings: Settings, asked: bool) -> str:
    """The kind for a run that was last on `gpu`. It changes only if `--gpu` was `asked` for this time."""
    if not asked or settings.gpu == gpu or (settings.gpu, gpu) == ("auto", "cpu"):
        if in_reach(gpu, settings):
            return gpu
        here = ", ".join(card.name for card in device.cards())
        other = f"; or `evolve resume --gpu auto` moves it to the {here}" if here else ""
        raise UsageError(
            f"This run is for {gpu!r}, which is not here. Copy it to a machine with one, or use --ray{other}."
        )
    wanted = kind(settings)
    on_cpu = wanted == "cpu" if settings.ray else device.find(wanted) == device.CPU
    if on_cpu != (gpu == "cpu"):
        other = "the CPU" if on_cpu else "a GPU"
        raise UsageError(f"This run is for {gpu!r}, and its kernels cannot run on {other}. Start a new run.")
    return wanted
