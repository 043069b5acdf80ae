"""A model's layer, as `evolve profile` saves it: a folder with a function's task and its weights."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from .. import attachments
from ..protocol import Problem, UsageError
from . import sources
from .base import Target
from .function import FunctionFormat

FILE = "layer.json"
VERSION = 1
MAX_BYTES = 32 << 20
NEEDED = {
    "name",
    "parameters",
    "tree",
    "tensors",
    "dims",
    "timed",
    "backward",
    "original",
    "libraries",
    "step",
}


class LayerFormat(FunctionFormat):
    accepts = "a folder that `evolve profile` wrote"
    options = ()

    def recognises(self, target: Target) -> bool:
        return os.path.isfile(target.path / FILE)  # noqa: PTH113 - Path's own raises for a long name

    def read(self, target: Target) -> Problem:
        """The problem is a function's in every way, and so is its `format`."""
        file, remedy = target.path / FILE, "Write it again with `evolve profile`."
        try:
            document = json.loads(sources.text(file, MAX_BYTES))
            version, problem = document["version"], msgspec.convert(document["problem"], Problem)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UsageError(f"{file} is damaged: {error}. {remedy}") from None
        if version != VERSION or not NEEDED.issubset(problem.spec):
            raise UsageError(f"{file} is damaged, or is from another version of evolve. {remedy}")
        attachments.restore(problem, target.path)
        return replace(problem, spec=problem.spec | {"compile": target.options.get("compile", True)})


def write(problem: Problem, folder: Path) -> None:
    folder.mkdir()
    attachments.save(problem, folder)
    document = {"version": VERSION, "problem": asdict(problem)}
    (folder / FILE).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


FORMAT = LayerFormat()
