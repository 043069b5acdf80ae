"""A patch for a model: one file with the kernels of its layers' runs, and `patch` and `unpatch`."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..capture import bindings
from ..evaluator.formats.function import describing, programs
from ..evaluator.protocol import Json, UsageError
from ..search.archive import Archive
from ..storage.records import Candidate
from ..storage.store import Store
from ..support.text import against_baseline
from . import launcher, op, patch_runtime

FILE = '''\
{docstring}

from math import inf as _inf
from math import nan as _nan

__all__ = ["patch", "unpatch"]


def patch(model):
    """Swap the model's layers for ones that run the kernels, in place, and return how many."""
    return _patch.apply(model)


def unpatch(model):
    """Undo `patch`, and return how many layers were put back."""
    return _patch.undo(model)


_LAYERS = {{}}
{layers}

def _runtime():
{runtime}

    return Patch


_patch = _runtime()(_LAYERS)
'''
LAYER = """
_KERNEL = {kernel}

_VERIFIED = {verified}

_LAYERS[{name!r}] = _VERIFIED, _KERNEL, {embedded}
"""
USE = (
    "`patch(model)` swaps the layers in place, and `unpatch(model)` undoes that. The model keeps its "
    "parameters, its state_dict keys and its hooks. A kernel runs only on the device and with the arguments "
    "that it was verified for, and any other call runs the original. No guard reads a tensor's values, so "
    "their ranges below are assumed."
)


@dataclass(eq=False)
class Layer:
    """One task of a model, with the best of its runs."""

    archive: Archive
    name: str
    spec: Json
    left_out: str | None = None  # Why it is not in the patch.

    @classmethod
    def of(cls, archive: Archive) -> "Layer":
        layer, best = cls(archive, archive.problem.name, archive.problem.spec), archive.leader()
        if best is None:
            layer.left_out = "its run has no confirmed kernel"
        elif archive.source(best) == programs.eager(layer.spec):
            layer.left_out = "its run found nothing faster than the original"
        elif not any(gains for _, gains in layer.verified()["timed"]):
            layer.left_out = "its best kernel is slower than the original"
        return layer

    @property
    def best(self) -> Candidate:
        best = self.archive.leader()
        assert best
        return best

    @property
    def alone(self) -> str:
        """How its kernel fared in its own run."""
        best = self.archive.leader()
        return against_baseline(self.archive.reported(best), self.archive.brief.baseline_name) if best else ""

    def kernel(self) -> str:
        return launcher.inline(self.archive.source(self.best), current_stream=True)

    def verified(self) -> Json:
        machine = self.archive.timed_on(self.best)
        assert machine
        device, spec = "CPU" if machine.gpu == "cpu" else machine.name, self.spec | self.archive.brief.facts
        function = spec["step"].get("function")
        verified = op._verified(spec, self.kernel(), device, self.archive.reported(self.best))
        return verified | {"function": function and function | {"is_in_script": bool(spec["embedded"])}}


def gather(runs: Sequence[Path], runs_dir: Path) -> tuple[list[Layer], list[Path]]:
    """The layers of the latest step among these runs, hottest first, and the runs that are of no use."""
    archives = [Archive(Store(folder)) for folder in runs]
    layers = [Layer.of(archive) for archive in archives if "step" in archive.problem.spec]
    if not layers:
        raise UsageError(
            f"{runs[0] if len(runs) == 1 else runs_dir} has no run of a model's layer. Make some with "
            "`evolve profile train.py:step -o tasks` and `evolve run --task tasks`, or give --runs-dir."
        )
    best: dict[str, Layer] = {}
    for layer in sorted(layers, key=_rank):
        if layer.spec["step"]["name"] == layers[-1].spec["step"]["name"]:
            best.setdefault(_identity(layer.spec), layer)
    chosen, names = sorted(best.values(), key=lambda layer: -layer.spec["worth"]), set[str]()
    for layer in chosen:
        if layer.name in names:  # From two profiles.
            layer.name = layer.archive.store.folder.name
        names.add(layer.name)
    used = {layer.archive.store.folder for layer in chosen}
    return chosen, [folder for folder in runs if folder not in used]


def _rank(layer: Layer) -> tuple[bool, float]:
    best = layer.archive.leader()
    return bool(layer.left_out), (best and best.time_us) or 0


def _identity(spec: Json) -> str:
    """Runs of one task share this, even if they come from two profiles."""
    tensors = [(each["dtype"], each["shape"], each["layout"], each["needs_grad"]) for each in spec["tensors"]]
    code = spec.get("module"), spec["step"].get("function"), spec["definitions"]
    return repr((spec["name"], spec["tree"], spec["timed"], spec["backward"], tensors, code))


def check_path(layers: Sequence[Layer], path: Path) -> None:
    """Before the step's check, which takes a while."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file with -o, such as fast_model.py.")
    script = layers[0].spec["step"]["name"].rpartition(":")[0].removesuffix(".py")
    modules = {module.partition(".")[0] for layer in layers for module in layer.spec["definitions"]}
    files = {Path(file).stem for layer in layers for file in layer.archive.problem.files}
    if path.stem in {*modules, *files, re.split(r"[./]", script)[-1]}:
        raise UsageError(f"{path} has the name of a module that the step uses. Use -o fast_{path.name}.")


def render(layers: Sequence[Layer], summary: str = "") -> str:
    def entry(layer: Layer) -> str:
        name = layer.spec["embedded"]
        source = layer.archive.problem.files.get(f"{name}.py")
        return LAYER.format(
            name=layer.name,
            kernel=op.quoted(layer.kernel()),
            verified=op._literal(layer.verified()),
            embedded=source and f"({name!r}, {op.quoted(source)})",
        )

    paragraphs = [
        "A patch for a model, found by evolve.",
        *(textwrap.fill(each, 100) for each in (summary, USE)),
    ]
    for layer in layers:
        arguments = describing.arguments(layer.spec | layer.archive.brief.facts, for_the_owner=True)
        paragraphs.append("\n- ".join([f"{layer.name}, which by itself is {layer.alone}:", *arguments]))
    return FILE.format(
        docstring=op.quoted("\n\n".join(filter(None, paragraphs)) + "\n"),
        layers="".join(map(entry, layers)),
        runtime=op.runtime("patch", bindings, patch_runtime),
    )
