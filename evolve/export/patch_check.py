"""Gives the user's step the last word on a patch: on what it computes, and on which kernels help it."""

import functools
import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from ..capture import process
from ..capture.outcome import distance, joined
from ..evaluator.formats.function.check import ROUNDINGS, UNITS
from ..evaluator.judge import stats
from ..evaluator.protocol import Json, UsageError
from ..evaluator.rounding import MULTIPLE
from ..support.text import microseconds
from . import patch
from .patch import Layer

NO_GAIN = "There is no gain: no kernel makes the step faster, so the patch changes nothing."
TOO_CLOSE = (
    "That is too close to call. The kernels stay, since each won when steps with and without it took turns."
)
log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Verdict:
    """What the step made of a patch. Each `Layer` says why it is left out, if it is."""

    step: str
    summary: str = NO_GAIN
    notes: list[str] = field(default_factory=list)
    original_us: float | None = None
    patched_us: float | None = None
    speedup: float | None = None  # Only if the gain is clear.
    before: dict[str, float] = field(default_factory=dict)  # Each layer's share of the step.
    after: dict[str, float] = field(default_factory=dict)


def check(layers: Sequence[Layer]) -> Verdict:
    origin, hopefuls = layers[0].spec["step"], [layer for layer in layers if not layer.left_out]
    if not hopefuls:
        return Verdict(origin["name"])
    with tempfile.TemporaryDirectory(prefix="evolve-") as scratch:
        (file := Path(scratch, "patch.py")).write_text(patch.render(hopefuls), encoding="utf-8")
        return Check(origin, file, hopefuls).run()


class Check:
    def __init__(self, origin: Json, file: Path, layers: list[Layer]) -> None:
        self._step, self._file, self._layers = origin["name"], file, layers
        self._folder = Path(origin["folder"]) if Path(origin["folder"]).is_dir() else Path.cwd()
        dtypes = {each["dtype"] for layer in layers for each in layer.spec["tensors"]}
        units = [unit for dtype, unit in UNITS.items() if str(dtype).removeprefix("torch.") in dtypes]
        self._unit = max(units, default=0.0)  # One rounding, in the narrowest dtype that a kernel takes.
        log.info(f"Running {self._step} without the patch.")
        self._original = self._trial()

    def run(self) -> Verdict:
        timed = self._attempt(self._layers, choose=True)
        if isinstance(timed, str) and len(self._layers) > 1:  # Find out whose fault it is.
            for layer in self._layers:
                layer.left_out = alone if isinstance(alone := self._attempt([layer]), str) else None
            if 0 < len(self._kept()) < len(self._layers):
                timed = self._attempt(self._kept(), choose=True)
        if isinstance(timed, str):
            return self._no_gain(timed)
        tried = self._kept()
        for layer in tried:
            if layer.name not in timed["kept"]:
                layer.left_out = self._why_no_help(layer, timed)
        final = timed if self._kept() in ([], tried) else self._attempt(self._kept())
        if isinstance(final, str):
            return self._no_gain(final, timed["before"])
        policy = stats.CPU if final["device"] == "CPU" else stats.GPU
        # A process can be lucky, so a verdict has to hold against both of those without the patch.
        originals = [trial["times"] for trial in (self._original, self._repeat)]
        verdicts = {stats.compare([final["times"]], [times], policy).verdict for times in originals}
        if verdicts == {"slower"} or not self._kept():
            return self._no_gain("the step is slower with it, in a fresh process", timed["before"])
        original_us = min(stats.estimate(times, policy).mean for times in originals)
        patched_us = stats.estimate(final["times"], policy).mean
        speedup = original_us / patched_us if verdicts == {"faster"} else None
        summary = (
            f"{self._step} takes {microseconds(patched_us)} with the patch and {microseconds(original_us)} "
            f"without it, on the {final['device']}"
        ) + (f": it is {speedup:.2f} times as fast." if speedup else f". {TOO_CLOSE}")
        notes = [*self._on_repeating(), self._on_values(final), self._on_memory(final)]
        shares = timed["before"], timed["after"]
        return Verdict(self._step, summary, notes, original_us, patched_us, speedup, *shares)

    @functools.cached_property
    def _repeat(self) -> Json:
        log.info("Running it without the patch again.")
        return self._trial()

    @property
    def _noise(self) -> dict[str, float]:
        return self._distances(self._repeat)

    def _kept(self) -> list[Layer]:
        return [layer for layer in self._layers if not layer.left_out]

    def _no_gain(self, reason: str, shares: dict[str, float] | None = None) -> Verdict:
        for layer in self._kept():
            layer.left_out = reason
        return Verdict(self._step, notes=self._on_repeating(), before=shares or {})

    def _trial(self, **arguments: object) -> Json:
        return process.run("trial:run", self._step, self._folder, **arguments)

    def _attempt(self, layers: list[Layer], choose: bool = False) -> Json | str:
        """The trial with these kernels, or what is wrong with it."""
        names = [layer.name for layer in layers]
        log.info(f"{'Checking and timing' if choose else 'Checking'} it with {', '.join(names)}.")
        try:
            trial = self._trial(patch=str(self._file), use=names, choose=choose)
        except UsageError as error:
            return f"the step fails with it ({str(error).rstrip('.')})"
        gaps, noise = self._distances(trial), self._noise
        far = [name for name, gap in gaps.items() if gap > ROUNDINGS * max(self._unit, noise.get(name, 0))]
        if far := [name for name in far if gaps[name] > self._allowed(name)]:
            name = max(far, key=gaps.__getitem__)
            return f"it changes {name} {_by(gaps[name])}, which is more than rounding can explain"
        return trial

    def _allowed(self, name: str) -> float:
        """A deep model, or a gradient that nearly cancels, can make much of one rounding."""
        finite = [gap for gap in self._sensitivity.values() if gap < math.inf]
        return MULTIPLE * max(self._sensitivity.get(name, 0), median(finite or [0]))

    @functools.cached_property
    def _sensitivity(self) -> dict[str, float]:
        log.info("Measuring how far one rounding of each weight moves the step's results.")
        return self._distances(self._trial(nudge=self._unit))

    def _distances(self, trial: Json) -> dict[str, float]:
        ours, theirs = trial["values"], self._original["values"]
        return {name: distance(ours.get(name), theirs.get(name)) for name in theirs | ours}

    def _why_no_help(self, layer: Layer, trial: Json) -> str:
        if layer.name in trial["ran"]:
            return "the step is no faster with it, beyond the noise"
        if (device := layer.verified()["device"]) != trial["device"]:
            return f"its kernel was verified on the {device}, and the step runs on the {trial['device']}"
        if trial["compiled"]:
            return (
                "its kernel never ran in the step. Under torch.compile a model may pass other arguments, "
                "such as a mask, so try the step without it. If the model has changed, profile it again"
            )
        return "its kernel never ran in the step. If the model or its shapes have changed, profile it again"

    def _on_repeating(self) -> list[str]:
        if not any((noise := self._noise).values()):
            return []
        name = max(noise, key=noise.__getitem__)
        return [
            f"The step does not repeat: in two seeded runs without the patch, {name} differs "
            f"{_by(noise[name])}. The comparison cannot show a fault that is smaller than that."
        ]

    def _on_values(self, trial: Json) -> str:
        """The gradients count as one vector, since one that is truly zero holds only noise."""
        ours, theirs, sentences = trial["values"], self._original["values"], []
        names = theirs.keys() & ours.keys()
        if "the loss" in names:
            patched, original = ours["the loss"][0], theirs["the loss"][0]
            sentences.append(f"The loss is {patched:.7g} with the patch, and {original:.7g} without.")
        for what, start in (("gradient", "the gradient"), ("output", ("the output", "the step"))):
            if chosen := [name for name in names if name.startswith(start)]:
                gap = distance(*(joined(side[name] for name in chosen) for side in (ours, theirs)))
                sentences.append(f"The {what} {f'differs {_by(gap)}' if gap else 'is the same'}.")
        return " ".join(sentences) or "The step has no loss and no result, so no values were compared."

    def _on_memory(self, trial: Json) -> str:
        ours, theirs = (f"{each['peak'] / 2**20:,.1f} MiB" for each in (trial, self._original))
        return f"Peak memory, beyond what is held between steps, is {ours} with it and {theirs} without."


def _by(gap: float) -> str:
    return "altogether" if gap == math.inf else f"by {gap:.1e} of its norm"
