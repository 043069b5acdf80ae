"""Calls a program's `run` in the worker, with or without buffers for its outputs."""

import importlib
from pathlib import Path
from typing import Any

import torch

from ...closeness import copied
from ...protocol import Fault, Json
from .programs import takes_outputs
from .results import as_outputs


class Candidate:
    """The `custom_kernel` of the program in submission.py."""

    def __init__(self, inputs: int, outputs: dict[str, str], takes_dicts: bool) -> None:
        module = importlib.import_module("submission")
        if not callable(getattr(module, "run", None)):
            raise Fault("compile_error", "the program defines no function run")
        self._run, self._outputs, self._takes_dicts = module.run, outputs, takes_dicts
        self._takes_outputs = takes_outputs(Path(str(module.__file__)).read_text(encoding="utf-8"), inputs)

    def __call__(self, data: Json) -> list[torch.Tensor]:
        outputs = self._call(data["inputs"], data["outputs"])
        if "next" in data:  # It must leave the first call's outputs alone.
            self._call(data["next"], copied(data["outputs"]))
        return outputs

    def _call(self, inputs: list[Any], buffers: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._takes_outputs:
            self._run(*inputs, *buffers)
            return buffers
        result = self._run(*inputs)
        if isinstance(result, dict) and not self._takes_dicts:
            raise Fault("wrong", "it returned a dict. Return a tuple, in the order of the outputs")
        try:
            return as_outputs(result, self._outputs, buffers[0].device)
        except ValueError as error:
            raise Fault("wrong", f"it {error}") from None
