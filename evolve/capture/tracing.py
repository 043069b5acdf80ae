"""Follows the calls of modules, and of the functions that `--include` names, through one step."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from ..evaluator.closeness import tensors
from ..evaluator.formats.function import portable, values
from ..evaluator.formats.function.embedding import import_path, is_module
from ..evaluator.protocol import UsageError
from .bindings import rebind
from .step import Step

# The names of ranges in torch's profiler. Unlike `record_function`, these also own a Triton kernel's launch.
CALL, OVERHEAD = "evolve call ", "evolve overhead"
scope = torch._C._profiler._RecordFunctionFast


@dataclass(frozen=True)
class Form:
    """What the calls of one task have in common: all of their arguments but the sizes."""

    tree: str
    tensors: str  # The device, dtype, rank and layout of each.
    autocast: torch.dtype | None
    unsupported: str | None  # The type of an argument that a kernel cannot take.


@dataclass(eq=False)
class Call:
    target: Any  # A Module or a function.
    parent: "Call | None"
    form: Form
    shapes: tuple[torch.Size, ...]
    needs_grad: tuple[bool, ...]
    is_on_gpu: bool
    nodes: range = range(0)  # The sequence numbers of the autograd nodes that it made.
    # The rest is from the profiler. Times leave out the calls inside this one.
    forward_us: float = 0.0
    backward_us: float = 0.0
    has_backward: bool = False
    operators: set[str] = field(default_factory=set)  # Those that its own code calls.

    @property
    def kind(self) -> Any:
        """The class of a layer, or the function."""
        return type(self.target) if is_module(self.target) else self.target

    def lineage(self) -> Iterator["Call"]:
        call: Call | None = self
        while call:
            yield call
            call = call.parent


Watcher = Callable[[Call, tuple[Any, ...], dict[str, Any]], None]


def trace(
    step: Callable[[], object], functions: Sequence[Any], watch: Watcher = lambda *_: None
) -> list[Call]:
    """The calls of one step, in order. `watch` sees the arguments of each before it runs."""
    calls, local = list[Call](), threading.local()  # On a GPU, the backward pass has a thread of its own.

    def traced(target: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with scope(OVERHEAD):
            calls.append(call := _describe(target, getattr(local, "call", None), args, kwargs))
            watch(call, args, kwargs)
        local.call, first = call, torch._C._autograd._get_sequence_nr()
        try:
            with scope(f"{CALL}{len(calls) - 1}"):
                return function(*args, **kwargs)
        finally:
            local.call, call.nodes = call.parent, range(first, torch._C._autograd._get_sequence_nr())

    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_module(module):
            return call_impl(module, *args, **kwargs)
        return traced(module, functools.partial(call_impl, module), args, kwargs)

    def stand_in(function: Any) -> Any:
        return functools.wraps(function, updated=())(lambda *a, **k: traced(function, function, a, k))

    call_impl = torch.nn.Module._call_impl
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code has no layers.
        undo.enter_context(mock.patch.object(torch.nn.Module, "_call_impl", call_module))
        for function in functions:
            rebind(function, replacement := stand_in(function))
            undo.callback(rebind, replacement, function)
        step()
    return calls


def _describe(target: Any, parent: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    tree = repr(portable.flatten((args, dict(sorted(kwargs.items()))), given := list[torch.Tensor]()))
    unsupported = tree.partition("('unsupported', '")[2].partition("'")[0] or None
    if any(each.layout != torch.strided or each.is_nested for each in given):
        unsupported, given = "sparse or nested tensor", []
    layouts = [(t.device, t.dtype, t.dim(), t.is_contiguous() or values.layout_of(t)) for t in given]
    is_on_gpu = any(each.is_cuda for each in given or tensors((args, kwargs)))
    device = "cuda" if is_on_gpu else "cpu"
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return Call(
        target,
        parent,
        Form(tree, repr(layouts), autocast, unsupported),
        tuple(each.shape for each in given),
        tuple(each.requires_grad for each in given),
        is_on_gpu,
    )


def name_of(kind: Any) -> str:
    place = None if hasattr(kind, "__name__") else import_path(kind)
    return place[1] if place else str(getattr(kind, "__name__", type(kind).__name__))


def require_layers(step: Step, calls: list[Call]) -> None:
    if not calls:
        raise UsageError(
            f"{step.text} runs no layer. Call the model as `model(x)` inside it, or name a plain function "
            "with --include MODULE:NAME."
        )
    require_unpatched(step, calls)


def require_unpatched(step: Step, calls: list[Call]) -> None:
    if any("_unpatched" in getattr(call.kind, "__dict__", ()) for call in calls):
        raise UsageError(f"{step.text} already runs with a patch. Leave the call of `patch` out for now.")


def outermost(calls: list[Call]) -> list[torch.nn.Module]:
    """The modules that ran, but for those that are part of another which did."""
    ran = {id(call.target): call.target for call in calls if is_module(call.target)}
    roots, inner = list[torch.nn.Module](), set[int]()
    for module in ran.values():
        if id(module) not in inner:
            roots.append(module)
            inner.update(id(part) for part in module.modules() if part is not module)
    return [root for root in roots if id(root) not in inner]


def device_of(calls: list[Call]) -> torch.device:
    return torch.device("cuda" if any(call.is_on_gpu for call in calls) else "cpu")
