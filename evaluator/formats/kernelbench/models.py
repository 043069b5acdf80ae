"""Builds and calls a KernelBench model as KernelBench does. The judge and the worker both use this."""

import importlib
import linecache
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import torch

from ...protocol import Fault

SEED = 42  # KernelBench's, so that `Model` and `ModelNew` draw the same weights.
FILE = "<task>/reference.py"


def seed(value: int = SEED) -> None:
    torch.manual_seed(value)
    random.seed(value)
    numpy.random.seed(value % 2**32)


def execute(source: str) -> ModuleType:
    """The problem's file as a module, under a name that no `import` statement can spell."""
    module = sys.modules[FILE] = ModuleType(FILE)
    module.__file__ = FILE
    linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
    seed()
    exec(compile(source, FILE, "exec", dont_inherit=True), vars(module))
    return module


class Runner:
    """A model in float32 on the device. It stays in training mode, as KernelBench leaves it."""

    def __init__(self, kind: Callable[..., Any], problem: ModuleType, device: torch.device) -> None:
        seed()
        arguments = [
            value.to(device, torch.float32) if isinstance(value, torch.Tensor) else value
            for value in problem.get_init_inputs()
        ]
        seed()
        with torch.no_grad():
            self._model = kind(*arguments).to(device=device, dtype=torch.float32)
        self._device = device
        self._is_random = True  # Assumed until a call uses no random numbers.

    def __call__(self, data: Any) -> Any:
        with torch.no_grad():
            if not self._is_random:
                return self._model(*data)
            # Seeding makes dropout repeatable. It takes time, so deterministic models skip it.
            torch.manual_seed(SEED)
            before = self._generators()
            output = self._model(*data)
            self._is_random = not torch.equal(before, self._generators())
            return output

    def _generators(self) -> torch.Tensor:
        on_gpu = [torch.cuda.get_rng_state()] if self._device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *on_gpu])


def candidate(source: str, device: str) -> Runner:
    """The `custom_kernel` of the program in submission.py."""
    problem = execute(source)
    seed()
    kind = getattr(importlib.import_module("submission"), "ModelNew", None)
    if not callable(kind):
        raise Fault(
            "compile_error",
            "the program defines no class ModelNew; a KernelBench solution is a torch.nn.Module of that "
            "name, with the constructor and the forward of Model",
        )
    return Runner(kind, problem, torch.device(device))
