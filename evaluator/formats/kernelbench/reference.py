"""The reference model, and what a few trial calls show of it: its dtypes, randomness, writes and state."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from ... import rounding
from ...closeness import difference, pairs, tensors
from .. import state
from . import models
from .inputs import Inputs, Variation
from .models import Runner, Setup


class Reference:
    def __init__(self, source: str, device: torch.device, precision: str) -> None:
        self.problem = models.execute(source)
        self.inputs = Inputs(self.problem, device)
        self.setup = self._find_dtypes(Setup(device.type, precision))
        self.runner = Runner(self.problem.Model, self.problem, self.setup)
        fresh = state.Checkpoint(self.runner.model)
        self.written = self._find_writes()
        self.carried = self._find_state(fresh)
        is_random = self._is_random(fresh)
        # Batch statistics never affect a call in training mode, so they need no reset.
        layers = {name for name, layer in self.runner.model.named_modules() if isinstance(layer, _NormBase)}
        resets = any(name.rpartition(".")[0] not in layers for name in self.carried)
        self.setup = replace(self.setup, is_random=is_random, resets=resets)
        self.runner = Runner(self.problem.Model, self.problem, self.setup)

    def generate(self, seed: int, variation: Variation | None = None) -> list[Any]:
        return self.inputs.generate(seed, variation or Variation(), self.setup)

    def _find_dtypes(self, setup: Setup) -> Setup:
        """The dtypes that the task has, or else KernelBench's cast of everything, if only that runs."""
        probe = Runner(self.problem.Model, self.problem, replace(setup, precision="fp32", casts_all=False))
        held, data = state.values(probe.model), self.inputs.generate(1, Variation(), probe.setup)
        floats = {each.dtype for each in tensors([held, data]) if each.is_floating_point()}
        self.has_half_floats = any(dtype.itemsize < 4 for dtype in floats)
        attributes = (value for module in probe.model.modules() for value in vars(module).values())
        has_attributes = any(type(value) is torch.Tensor for value in attributes)
        own = replace(setup, casts_all=floats <= {torch.float32}, moves_attributes=has_attributes)
        del probe, held, data
        try:
            return self._tried(own)
        except Exception as error:
            with may_fail():
                self.inputs.all_floats, self.has_half_floats = True, False
                return self._tried(replace(own, casts_all=True))
            self.inputs.all_floats = False
            if setup.precision in ("fp16", "bf16") and self._tried(replace(own, precision="fp32")):
                error.add_note(
                    f"It runs in float32, so --precision {setup.precision} is the cause: leave that out."
                )
            raise

    def _tried(self, setup: Setup) -> Setup:
        Runner(self.problem.Model, self.problem, setup)(self.inputs.generate(1, Variation(), setup))
        return setup

    def _find_writes(self) -> frozenset[int]:
        """`_version` also counts a write that changes no value, as an in-place ReLU of these does."""
        data = self.generate(1)
        self.input_count = len(tensors(data))
        self.runner(copy := tree_map_only(torch.Tensor, torch.clone, data))
        both = enumerate(zip(tensors(data), tensors(copy), strict=True))
        return frozenset(i for i, (old, new) in both if new._version or difference(new, old))

    def _find_state(self, fresh: state.Checkpoint) -> list[str]:
        """The values that depend on earlier calls. A table that the first call merely caches is none."""

        def after(*seeds: int) -> dict[str, state.Value]:
            fresh.restore()
            for seed in seeds:
                self.runner(self.generate(seed))
            return state.copies(self.runner.model)

        once = after(1)
        if not state.changed(after(), once):
            return []
        return list(dict.fromkeys(state.changed(once, after(2)) + state.changed(once, after(1, 2))))

    def _is_random(self, fresh: state.Checkpoint) -> bool:
        def call(seed: int) -> tuple[Any, bool]:
            fresh.restore()
            data = self.generate(1)
            models.seed(seed)
            before = _generator_states()
            return tree_map_only(torch.Tensor, torch.clone, self.runner(data)), _generator_states() != before

        output, draws = call(1)
        return draws and any(difference(a, b) for _, a, b in pairs(output, call(2)[0]))


@contextlib.contextmanager
def may_fail() -> Iterator[None]:
    """For an attempt that has a fallback. If the problem itself is broken, the fallback will say so."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception:  # noqa: BLE001 - the problem's code may raise anything
        return


def _generator_states() -> tuple[object, ...]:
    return rounding.generator_states(), random.getstate(), pickle.dumps(numpy.random.get_state())
