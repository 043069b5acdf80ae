"""The user's step: loading it, calling it and timing it."""

import contextlib
import inspect
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy
import torch

from ..evaluator.formats.function import loading
from ..evaluator.protocol import UsageError
from .process import TOO_LARGE

PHASE_SECONDS = 10  # A slow step is repeated less often.
T = TypeVar("T")


class Step:
    def __init__(self, text: str) -> None:
        """Seed every generator, and then import the step's file, which as a rule builds the model."""
        self.text, self._calls = text, 0
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(0)
        sys.argv = [text.rpartition(":")[0]]  # A script that parses its options gets their defaults.
        sys.path.append(str(Path.cwd()))
        with mock.patch.object(torch, "compile", wraps=torch.compile) as compiler:
            self._function, _, self.home = loading.load(text)
        self.is_compiled = compiler.called
        if not _takes_nothing(self._function):
            raise UsageError(
                f"{text} is not a function without arguments. Write one that does a step of your work, such "
                "as `def step(): model(batch).loss.backward()`."
            )

    def __call__(self) -> Any:
        self._calls += 1
        try:
            result = self._function()
            wait_for_gpu()
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the user's code may raise anything
            raise UsageError(self._failure(error)) from None
        return result

    def time_us(self) -> float:
        started = time.perf_counter()
        self()
        return 1e6 * (time.perf_counter() - started)

    def _failure(self, error: BaseException) -> str:
        cause = loading.explain(error)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            return f"{self.text} does not fit in memory: {cause}. {TOO_LARGE}"
        if self._calls == 1:
            return f"{self.text} fails: {cause}. Fix that first."
        return f"{self.text} fails on call {self._calls}: {cause}. It has to work any number of times."


def _takes_nothing(function: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        inspect.signature(function).bind()
        is_lazy = inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function)
        return not (is_lazy or isinstance(function, type | torch.nn.Module))
    return False


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def repeat(work: Callable[[], T], times: int) -> list[T]:
    """At least once."""
    deadline, results = time.monotonic() + PHASE_SECONDS, [work()]
    while len(results) < times and time.monotonic() < deadline:
        results.append(work())
    return results
