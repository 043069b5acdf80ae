"""Builds and calls a KernelBench model as KernelBench does. The judge and the worker both use this."""

import contextlib
import difflib
import importlib
import inspect
import linecache
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_map_only

from ... import off_gpu
from ...protocol import Fault, Json
from .. import state
from . import weights
from .gain import Gain

SEED = 42  # KernelBench's, so that `Model` and `ModelNew` draw the same weights.
OTHER_SEED = 43
FILE = "<task>/reference.py"
DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Setup:
    """How both models are built and called. The judge works this out from the reference."""

    device: str
    precision: str = "fp32"
    casts_all: bool = (
        True  # Every float parameter takes the precision, as in KernelBench, and not only float32.
    )
    moves_attributes: bool = False  # Tensors that are plain attributes move to the device too.
    is_random: bool = False  # Each call's last argument is a seed.
    resets: bool = False  # The model carries state, so each call starts from the freshly built one.

    def cast(self, tensor: torch.Tensor, always: bool = False) -> torch.Tensor:
        return tensor.to(
            self.device, DTYPES[self.precision] if always or tensor.dtype == torch.float32 else None
        )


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


def constructor_arguments(problem: ModuleType) -> tuple[Sequence[Any], Json]:
    """KernelBench's list of arguments, or the `[args, kwargs]` of KernelBook, or a dict of keywords."""
    given, signature = problem.get_init_inputs(), inspect.signature(problem.Model)
    readings: list[tuple[Any, Any]] = [([], given) if isinstance(given, dict) else (given or [], {})]
    match given:
        case [list() | tuple() as args, dict() as kwargs]:
            readings.insert(0, (args, kwargs))
    for args, kwargs in readings:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            cause = error
        else:
            return args, kwargs
    raise TypeError(
        f"Model{signature} cannot take what get_init_inputs() returns, a list of its arguments: {cause}"
    )


class Runner:
    """A model on the device. It stays in training mode, as KernelBench leaves it."""

    def __init__(
        self, kind: Callable[..., Any], problem: ModuleType, setup: Setup, varied: Any = None, gain: float = 1
    ) -> None:
        """With `varied`, a list of weights, it gets other values for those and for its random ones."""
        self.kind, self.problem, self.setup = kind, problem, setup
        if setup.precision == "tf32":
            torch.backends.cuda.matmul.allow_tf32 = True
        with off_gpu.section():  # Drawing large weights takes seconds.
            if varied is None:
                model = self.build(SEED)
            else:
                model = weights.build_varied(
                    lambda: self.build(OTHER_SEED, gain), [weights.Weight(*each) for each in varied]
                )
        self.model = self._placed(model)
        self._checkpoint = state.Checkpoint(self.model) if setup.resets else None

    def build(self, weight_seed: int, gain: float = 1) -> Any:
        seed()
        args, kwargs = tree_map_only(torch.Tensor, self.setup.cast, constructor_arguments(self.problem))
        seed(weight_seed)
        with torch.no_grad(), Gain(gain) if gain != 1 else contextlib.nullcontext():
            return self.kind(*args, **kwargs)

    def _placed(self, model: Any) -> Any:
        setup = self.setup
        model = (
            model.to(setup.device, DTYPES[setup.precision]) if setup.casts_all else model._apply(setup.cast)
        )
        for _, table in state.tables(model) if setup.moves_attributes else ():
            table.update({key: setup.cast(held) for key, held in table.items() if type(held) is torch.Tensor})
        return model

    def prepare(self) -> None:
        """The worker calls this before each call, outside the timed window."""
        if self._checkpoint:
            self._checkpoint.restore()

    def __call__(self, data: Any) -> Any:
        if isinstance(data, dict):
            return Runner(self.kind, self.problem, self.setup, data["weights"], data["gain"]).in_a_row(data)
        if self.setup.is_random:
            *data, call_seed = data
            seed(call_seed)
        with torch.no_grad():
            return self.model(*data)

    def in_a_row(self, data: Json) -> Json:
        """The outputs of several calls, and how they changed each of the state's values that `data` lists."""
        before = state.copies(self.model) if data["state"] else {}
        outputs = [tree_map_only(torch.Tensor, torch.clone, self(inputs)) for inputs in data["calls"]]
        after = state.values(self.model) if data["state"] else {}
        listed = {name for name, *_ in data["state"]}
        renamed = [name for name in state.changed(before, after) if name not in listed]
        changes, absent = {}, []
        for name, shape, dtype, is_required in data["state"]:
            change = torch.zeros(shape, dtype=dtype, device=self.setup.device)
            if own := _own_name(name, change.shape, after, renamed if is_required else []):
                change = weights.arranged(_change(before.get(own), after[own]), change).to(dtype)
            elif is_required:
                raise Fault(
                    "wrong", f"the reference updates its buffer {name}, and this model keeps none like it"
                )
            else:
                absent.append(name)
            changes[name] = change
        return {"outputs": outputs, "changes of state": changes, "absent": " ".join(absent)}


def _own_name(name: str, shape: torch.Size, values: dict[str, state.Value], renamed: list[str]) -> str | None:
    """What a model calls a value of the reference's state. A name that is found leaves `renamed`."""
    fitting = [each for each in (name, *renamed) if each in values and _size(values[each]) == shape.numel()]
    own = next(iter(difflib.get_close_matches(name, fitting, n=1, cutoff=0)), None)
    if own in renamed:
        renamed.remove(own)
    return own


def _size(value: state.Value) -> int:
    return value.numel() if isinstance(value, torch.Tensor) else 1


def _change(before: state.Value | None, after: state.Value) -> torch.Tensor:
    """A running mean moves little in one call, so its change is compared and not its value."""
    old, new = torch.as_tensor(0 if before is None else before), torch.as_tensor(after)
    if not new.is_floating_point():
        return new
    return new.double() - old.to(new.device).double() if old.shape == new.shape else new.double()


def candidate(source: str, setup: Json) -> Runner:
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
    return Runner(kind, problem, Setup(**setup))
