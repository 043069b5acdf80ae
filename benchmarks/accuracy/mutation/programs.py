"""Makes wrong and right programs from a problem, at the places that one traced call shows."""

import collections
import inspect
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from . import edits
from .shrinking import build, execute

WRONG, RIGHT = ("bias", "activation", "scale", "tail", "write"), ("reordered", "float64", "compiled")
PLACES = 4  # At most, for each kind in each problem.
ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh"),
    *("hardtanh", "hardswish", "hardsigmoid", "clamp", "softmax", "log_softmax"),
}
SUMS = {*edits.PRODUCTS, *edits.CONVOLUTIONS, "sum", "mean", "logsumexp", "norm", "cumsum"}
FORWARD = "super().forward(*inputs)"
MODEL_NEW = "\n\nclass ModelNew(Model):\n    def forward(self, *inputs):\n        {}\n"


class Program(NamedTuple):
    kind: str
    place: str
    source: str


class Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Program] = []  # Each with only the body of its `forward`.
        self.seen, self.can_reorder = collections.Counter[str](), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = edits.name_of(func), kwargs or {}
        if args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
            for kind, edit in _edits(name, args):
                body = _under(f"AtOneCall({edit}, {name!r}, {self.seen[name]})")
                self.found.append(Program(kind, f"{name} call {self.seen[name] + 1}", body))
        self.seen[name] += 1
        result = edits.reordered(func, args, kwargs)
        self.can_reorder |= result is not None
        return func(*args, **kwargs) if result is None else result


def made_from(problem: str, seed: int) -> list[Program]:
    """All but the compiled one, which is the format's own seed."""
    model, inputs = build(problem, "Model"), execute(problem)["get_inputs"]()
    versions = [each._version for each in inputs if torch.is_tensor(each)]
    attributes = {name: each.clone() for name, each in vars(model).items() if torch.is_tensor(each)}
    with torch.no_grad(), Trace() as trace:
        model(*inputs)
    found = [*trace.found, *_parameters(model)]
    found.append(Program("tail", "the last output element", f"return without_last_element({FORWARD})"))
    if versions != [each._version for each in inputs if torch.is_tensor(each)]:
        found.append(
            Program("write", "the input", "return without_writes_to_inputs(super().forward, inputs)")
        )
    for name, before in attributes.items():
        if not torch.equal(before, getattr(model, name)):
            body = f"return without_carrying(self, {name!r}, super().forward, inputs)"
            found.append(Program("write", name, body))
    chosen = []
    for kind in WRONG:
        places = [each for each in found if each.kind == kind]
        chosen += random.Random(seed).sample(places, min(PLACES, len(places)))
    if trace.can_reorder:
        chosen.append(Program("reordered", "", _under("Reordered()")))
    chosen.append(Program("float64", "", "return in_double(self, super().forward, inputs)"))
    start = f"{problem}\n\n{inspect.getsource(edits)}"
    return [each._replace(source=start + MODEL_NEW.format(each.source)) for each in chosen]


def _edits(name: str, args: Any) -> Iterator[tuple[str, str]]:
    """The kinds of wrong program that one call gives, each with its function in `edits`."""
    operation, has_number = name.rstrip("_"), len(args) == 2 and isinstance(args[1], int | float)
    if operation in ACTIVATIONS:
        yield "activation", "skipped"
    elif has_number and operation in ("add", "sub"):
        yield "bias", "skipped"
    elif has_number and operation in ("mul", "div"):
        yield "scale", "skipped"
    elif name in SUMS and args[0].dim():
        yield "tail", "without_last_term"
    elif name == "batch_norm" and args[1] is not None:
        yield "write", "without_statistics"
    elif name in ("add_", "sub_", "mul_", "copy_", "setitem", "masked_fill_"):
        yield "write", "skipped"


def _parameters(model: torch.nn.Module) -> Iterator[Program]:
    for name, parameter in model.named_parameters():
        is_bias = any(word in name.rpartition(".")[2] for word in ("bias", "add", "sub", "sum"))
        if is_bias or parameter.squeeze().dim() <= 1:
            body = _under(f"WithConstant(self.get_parameter({name!r}), {0 if is_bias else 1})")
            yield Program("bias" if is_bias else "scale", name, body)


def _under(mode: str) -> str:
    return f"with {mode}:\n            return {FORWARD}"
