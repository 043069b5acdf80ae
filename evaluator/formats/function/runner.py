"""Calls the original or a candidate on a case's tensors. The judge and the worker both use this."""

import functools
import importlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ...protocol import Fault, Json
from . import modules
from .portable import describe, evaluate, flatten_result, table_of, unflatten

WAIT_CYCLES = 100_000_000  # About 50 ms, in which the CPU queues a whole call and its first allocations.
REPEATS = 4


class Runner:
    def __init__(self, spec: Json, function: Callable[..., Any] | None = None) -> None:
        """Without a `function`, it calls the original."""
        for module, name, value in evaluate(spec["constants"]):  # As they were when the task was captured.
            setattr(importlib.import_module(module), name, value)
        self._spec, self._tree, self._given = spec, evaluate(spec["tree"]), function
        paths = [each["path"].rpartition(".") for each in spec["tensors"] if "path" in each]
        self._first_weight, self.module = len(spec["tensors"]) - len(paths), None
        self._function: Callable[..., Any]
        if "skeleton" in spec:
            self.module = modules.rebuild(spec["skeleton"], spec["embedded"])
            self._slots = [(table_of(self.module.get_submodule(path), name), name) for path, _, name in paths]
            self._function = functools.partial(function or type(self.module).forward, self.module)
        else:
            self._slots = []
            self._function = function or getattr(importlib.import_module(spec["original"]), spec["name"])
        self._before = self._surroundings()

    def __call__(self, data: Json) -> Any:
        if "use" not in data:
            # Waking autograd's thread can take longer than a kernel, and a model pays that once a step.
            with torch.autograd.set_multithreading_enabled(False):
                return self.call(data["calls"][0])
        # Each use makes two calls, so that a buffer which they share shows.
        results = USES[data["use"]]([self, Runner(self._spec, self._given)], data["calls"])
        if self._surroundings() != self._before:
            raise Fault("wrong", "it changed the module's attributes, or a global setting of torch")
        return results

    def forward(self, tensors: list[torch.Tensor], with_grad: bool) -> Any:
        for (table, name), tensor in zip(self._slots, tensors[self._first_weight :], strict=True):
            table[name] = tensor
        args, kwargs = unflatten(self._tree, iter(tensors))
        with torch.set_grad_enabled(with_grad):
            return self._function(*args, **kwargs)

    def holds(self, tensors: list[torch.Tensor]) -> bool:
        """Whether the module still has the tensors that it was last given."""
        given = zip(self._slots, tensors[self._first_weight :], strict=True)
        return all(table[name] is tensor for (table, name), tensor in given)

    def call(self, call: Json) -> Json:
        result = self.forward(call["tensors"], "cotangents" in call)
        if "cotangents" not in call:
            return {"output": result}
        flatten_result(result, outputs := list[torch.Tensor]())
        return {"output": result, "gradient of": self._gradients(outputs, call)}

    def _gradients(self, outputs: list[torch.Tensor], call: Json) -> Json:
        named = zip(self._spec["tensors"], call["tensors"], strict=True)
        inputs = {spec["name"]: tensor for spec, tensor in named if tensor.requires_grad}
        wanted = [
            (output, cotangent)
            for output, cotangent in zip(outputs, call["cotangents"], strict=False)
            if cotangent is not None
        ]
        if self._given and not all(output.requires_grad for output, _ in wanted):
            raise Fault("wrong", "its output has no gradient. Compute it through a torch.autograd.Function")
        for remaining in reversed(range(call.get("backward passes", 1))):
            roots, cotangents = zip(*wanted, strict=True)
            found = torch.autograd.grad(
                roots, list(inputs.values()), cotangents, bool(remaining), materialize_grads=True
            )
        return dict(zip(inputs, found, strict=True))

    def _surroundings(self) -> Any:
        flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        return None if self.module is None else describe(self.module), flags, torch.get_default_dtype()


def copy_of(tensor: torch.Tensor, device: torch.device, poison: bool = False) -> torch.Tensor:
    """A leaf with the same strides, which `clone` may change. A poisoned copy holds no valid value yet."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = tensor.detach().as_strided([span * bool(tensor.numel())], [1]).to(device, copy=True)
    if poison:
        memory.fill_(math.nan if tensor.is_floating_point() else 0)
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)


def _cloned(call: Json, poison: bool = False) -> Json:
    """The call with its own copy of each tensor."""
    return {
        key: [None if each is None else copy_of(each, each.device, poison) for each in value]
        for key, value in call.items()
    }


def _fill(target: Json, source: Json) -> None:
    for key in target:
        for ours, theirs in zip(target[key], source[key], strict=True):
            if ours is not None:
                ours.untyped_storage().copy_(_cloned({key: [theirs]})[key][0].untyped_storage())


def in_a_row(runners: list[Runner], calls: list[Json]) -> list[Json]:
    return [runners[0].call(_cloned(call)) for call in calls]


def in_threads(runners: list[Runner], calls: list[Json]) -> list[Json]:
    def repeat(runner: Runner, call: Json) -> Json:
        return [runner.call(_cloned(call)) for _ in range(REPEATS)][-2]

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(repeat, runners, calls))


def on_streams(runners: list[Runner], calls: list[Json]) -> list[Json]:
    """Both start at once, and each input arrives late on its own stream: a launch on another reads NaN."""
    streams, copies = [torch.cuda.Stream() for _ in calls], [_cloned(call, poison=True) for call in calls]
    gate, results = torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(gate):
        torch.cuda._sleep(WAIT_CYCLES)
    for runner, stream, call, copy in zip(runners, streams, calls, copies, strict=True):
        stream.wait_stream(gate)
        with torch.cuda.stream(stream):
            _fill(copy, call)
            results.append(runner.call(copy))
    torch.cuda.synchronize()
    return results


def in_a_graph(runners: list[Runner], calls: list[Json]) -> list[Json]:
    """The first call is captured, and the graph is then replayed on the second call's values."""
    first, static, graph = on_streams(runners, calls)[0], _cloned(calls[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = runners[0].call(static)
    for call in calls:
        _fill(static, call)
        graph.replay()
    torch.cuda.synchronize()
    return [first, result]


USES = {
    "two calls in a row": in_a_row,
    "two threads": in_threads,
    "two side streams": on_streams,
    "a CUDA graph": in_a_graph,
}


def candidate(spec: Json) -> Runner:
    """The `custom_kernel` of the program in submission.py."""
    name, settings = "forward" if "skeleton" in spec else spec["name"], Runner(spec)._surroundings()
    function = getattr(importlib.import_module("submission"), name, None)
    if not callable(function):
        raise Fault(
            "compile_error", f"the program defines no function {name}, which is what it has to replace"
        )
    runner = Runner(spec, function)
    runner._before = settings
    return runner
